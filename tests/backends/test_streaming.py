"""cpu-numba fetches ahead in large tensors, and writes them past the cache. Here all count as large."""

import pytest

import ggmlops as gg
from ggmlops.checking.cases import Case
from ggmlops.checking.check import check_case
from ggmlops.ops.common.samples import windowed
from ggmlops.runtime.discovery import open_device


def scores(keys, *queries):
    terms = [gg.new_tensor("f32", [keys, *queries]) for _ in "wh"]
    return gg.add_rel_pos(gg.new_tensor("f32", [keys * keys, queries[0] * queries[1], queries[2]]), *terms)


NODES = {
    "short rows over several threads": scores(14, 13, 11, 7),
    "short rows with edges": gg.pad_ext_circular(gg.new_tensor("f16", [37, 3001]), 1, 3),
    "fewer elements than a vector": gg.cont(windowed("i8", [3, 2])),
    "rows of two vectors": gg.get_rel_pos(gg.new_tensor("f32", [32, 73]), 37, 37),
    "long rows off the cache lines": gg.pad_ext(gg.new_tensor("f32", [101, 77, 3]), 1, 1, 1, 1),
    "a result with gaps": gg.cpy(gg.new_tensor("f32", [67, 41]), windowed("f16", [67, 41])),
}


@pytest.mark.parametrize("name", NODES)
def test_a_streamed_result_is_whole_and_nothing_else_is_written(name, monkeypatch):
    monkeypatch.setattr("ggmlops_cpu_numba.kernels.map._STREAM_BYTES", 0)
    monkeypatch.setattr("ggmlops_cpu_numba.kernels.map._AHEAD_ELEMENTS", 0)
    outcome = check_case(Case.of(NODES[name]), open_device("cpu-numba"))
    assert outcome.status == "passed", outcome.detail
