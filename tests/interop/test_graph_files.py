"""Writing GGUF files, and graphs in them."""

import json

import numpy as np
import pytest

import ggmlops as gg
import random_graphs
from ggmlops.interop import graph_files
from ggmlops.interop.records import to_record

NODES = "ggmlops.graph.nodes"


def counter():
    state = gg.tensor([1.0, 2.0], name="größe")
    step = gg.new_tensor("f32", [2], "step")
    return gg.Graph(gg.set_name(state * 2, "twice"), gg.add_inplace(state, step))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.gguf"


def test_tensors_and_metadata_come_back(path):
    tensors = {
        "q": gg.tensor(np.ones((3, 64)), "q4_0"),
        "turned": gg.transpose(gg.tensor([[1.0, 2], [3, 4]])),
    }
    metadata = {
        "a": "größe",
        "b": -3,
        "c": 0.5,
        "d": True,
        "e": ["x", "y"],
        "f": 2**40,
        "general.alignment": 64,
    }
    gg.save_gguf(path, tensors | {"plain": np.arange(3, dtype=np.int32)}, metadata)
    file = gg.load_gguf(path)
    assert {key: list(value) if key == "e" else value for key, value in file.metadata.items()} == metadata
    assert file.tensors["q"].tobytes() == tensors["q"].tobytes()
    assert file.tensors["turned"].numpy().tolist() == [[1, 3], [2, 4]]
    assert file.tensors["plain"].numpy().tolist() == [0, 1, 2]


def test_a_failed_write_leaves_the_old_file(path):
    gg.save_gguf(path, {"a": [1.0]})
    before = path.read_bytes()
    for tensors, metadata, words in [
        ({"a": gg.new_tensor("f32", [1])}, {}, "has no data"),
        ({}, {"k": {}}, "'k' must"),
        ({}, {"k": 1e300}, "too large"),
    ]:
        with pytest.raises(gg.GgufError, match=words):
            gg.save_gguf(path, tensors, metadata)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [before]


def test_a_graph_keeps_its_names_effects_and_weights(path):
    gg.save_graph(path, counter())
    graph = gg.load_graph(path)
    assert (list(graph.inputs), set(graph.tensors)) == (["step"], {"größe", "step", "twice"})
    plan = gg.plan(graph)
    assert [plan.run(step=[1, 1])[0].tolist() for _ in range(2)] == [[4, 6], [6, 8]]
    gg.save_graph(path, counter(), weights=False)
    assert set(gg.load_graph(path).inputs) == {"größe", "step"}


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_comes_back_node_for_node(path, seed):
    made = random_graphs.Graph(seed)
    graph = gg.Graph(made.outputs, made.nodes)
    gg.save_graph(path, graph)

    def described(graph):
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        return [
            (to_record(node), node.shape, numbers[node.root], [numbers[each] for each in node.parents])
            for node in graph.nodes
        ]

    assert described(gg.load_graph(path)) == described(graph)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"src": [0, 99]}, "99 is the position of no earlier node"),
        ({"op": "NO_SUCH"}, "NO_SUCH"),
        ({"ne": [2**62, 1, 1, 1]}, "damaged"),
        ({"ne": "2"}, '"ne" must be'),
        ({"name": "x" * 5000}, "more than 4,096 characters"),
    ],
)
def test_a_damaged_node_is_named(path, change, words):
    gg.save_graph(path, counter())
    file = gg.load_gguf(path)
    *others, last = file.metadata[NODES]
    gg.save_gguf(
        path, file.tensors, {**file.metadata, NODES: [*others, json.dumps(json.loads(last) | change)]}
    )
    with pytest.raises(gg.GgufError, match=f"node {len(others)} is damaged") as raised:
        gg.load_graph(path)
    assert words in str(raised.value)


def test_other_files_are_refused(path, monkeypatch):
    gg.save_gguf(path, {"a": [1.0]})
    with pytest.raises(gg.GgufError, match="holds no graph"):
        gg.load_graph(path)
    gg.save_graph(path, counter())
    monkeypatch.setattr(graph_files, "MOST_NODES", 2)
    with pytest.raises(gg.GgufError, match="the limit is 2"):
        gg.load_graph(path)
    path.with_suffix(".cut").write_bytes(path.read_bytes()[:200])
    with pytest.raises(gg.GgufError, match=r"graph\.cut"):
        gg.load_graph(path.with_suffix(".cut"))
