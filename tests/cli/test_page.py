"""`explain --format html`."""

from html.parser import HTMLParser

from support import ROOT, write_cases

NAME = '</title></span><script>alert(1)</script>" onload="x & é'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.text += data

    @property
    def rows(self):
        return {tag["id"]: tag["class"] for tag in self.tags if "id" in tag}


def test_the_page_agrees_with_the_json_and_stands_alone(cli):
    graph = f"{ROOT}/examples/seamless.py:graph"
    data = cli("explain -d opencl --format json", graph).json
    done = cli("explain -d opencl --format html", graph)
    page, colours = Page(done.out), {"opencl": "row d0", "cpu-numba": "row last"}
    assert done.status == 1
    assert page.rows == {
        f"n{node['index']}": colours[node["device"]] for node in data["nodes"] if node["src"]
    }
    assert all(node["reason"] in page.text for node in data["nodes"])
    assert all(f"Split {k} on {device}" in page.text for k, device in enumerate(data["splits"], 1))
    assert {tag["href"] for tag in page.tags if "href" in tag} == {f"#{row}" for row in page.rows}
    assert not any("src" in tag or tag["tag"] == "script" for tag in page.tags)


def test_names_stay_text(cli, tmp_path):
    source = f"gg.set_name(gg.new_tensor('f32', [2], {NAME!r}) * 2, {NAME!r})"
    (tmp_path / "a<b.py").write_text(f"import ggmlops as gg\ngraph = lambda: {source}", encoding="utf-8")
    case = {"op": "DUP", "name": NAME, "type": "f32", "ne": [2], "src": [{"type": "f32", "ne": [2]}]}
    for graph in (f"{tmp_path}/a<b.py:graph", write_cases(tmp_path / "a.jsonl", case, case | {"op": NAME})):
        out = cli("explain --format html", graph).out
        page = Page(out)
        assert out.isascii()
        assert NAME in page.text
        assert not any("onload" in tag or tag["tag"] == "script" for tag in page.tags)


def test_odd_graphs_are_drawn(cli, tmp_path):
    graphs = {
        "x": 0,
        "gg.new_tensor('f32', [0]) * 2": 1,
        "gg.win_part(x, 2)": 3,  # with its rewrite
        "[*(ys := [x * k for k in range(40)]), sum(ys[1:], ys[0])]": 79,
    }
    for expression, rows in graphs.items():
        text = f"import ggmlops as gg\nx = gg.new_tensor('f32', [2, 3, 3])\ngraph = lambda: {expression}"
        (tmp_path / "g.py").write_text(text)
        assert (
            len(Page(cli("explain -d opencl --rewrite --format html", f"{tmp_path}/g.py:graph").out).rows)
            == rows
        )
