"""The matrix's page, in a real browser."""

import json
import shutil

import pytest

from support import PAD_CASE, need_module, write_cases

NAME = "</script><!--<img src=x onerror=\"document.title='owned'\">' & é"
HEAD = "backend_name,op_name,op_params,test_mode,supported,error_message\n"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the path")
    with need_module("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cases("cases.jsonl", PAD_CASE | {"name": NAME}, PAD_CASE | {"op": NAME})
    result = cli("check --cases cases.jsonl --format json").json
    result["runs"][0] |= {"description": NAME, "kind": "emulated"}
    (tmp_path / "result.json").write_text(json.dumps(result))
    (tmp_path / "many.csv").write_text(HEAD + "".join(f"GPU0,ADD,n={n},support,1,yes\n" for n in range(250)))
    (tmp_path / "page.html").write_text(cli("matrix result.json many.csv --format html").out)
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.endswith("page.html") or problems.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())
    yield page
    assert (page.title(), problems) == ("Ops by device", [])
    page.close()


def ops(page):
    return page.locator("tbody th:visible").all_inner_texts()


def test_the_filter_and_the_heads(page):
    assert page.locator("thead th").all_inner_texts() == ["op", "cpu-numba (emulated)", "GPU0 (upstream)"]
    assert ops(page) == [NAME, "ADD", "PAD"]
    for typed, left in (("pad", ["PAD"]), ("add, pad", ["ADD", "PAD"]), (".*", [])):
        page.fill("#filter", typed)
        assert ops(page) == left
    assert page.inner_text("#count") == "0 of 3 ops"


def test_a_cell_opens_to_its_cases_and_their_commands(page):
    page.click("button[title^='PAD on']")
    assert NAME in page.inner_text("dialog li")
    assert page.inner_text("dialog code").startswith(
        "ggmlops check --device=cpu-numba --seed=0 --large --case '{"
    )
    page.keyboard.press("Escape")
    page.click("button[title^='ADD on']")
    assert page.locator("dialog li").count() == 200
    page.click("#more")
    assert page.locator("dialog code").last.inner_text() == "test-backend-ops support -b GPU0 -o 'ADD(n=249)'"
    assert page.locator("#more").is_hidden()
