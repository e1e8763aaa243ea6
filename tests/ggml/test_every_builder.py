"""`gg` has every function of ggml.h that makes a tensor."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import ggmlops as gg
from support import BUILDERS, missing, plausible, run_on

LEFT_OUT = {
    "custom callbacks: register an op": r"map_custom\d(_inplace)?|custom_(4d|inplace)",
    "dead or for tests": "flash_attn_back|sleep",
    "contexts and graphs: plans do this": r"get_(first_|next_)?tensor|graph_\w+|build_forward_select",
    "setters: keyword-only arguments": r"rope_set_\w+",
    "data and names: Tensor.assign and set_name": "set_zero|format_name",
}


def header(libggml):
    """In the source tree that CMake built the libraries from, or beside installed ones."""
    above = Path(libggml).resolve().parent
    roots = re.findall(
        r"(?m)^ggml_SOURCE_DIR:\w+=(.*)$", "".join(map(Path.read_text, above.glob("CMakeCache.txt")))
    )
    path = Path(roots[0] if roots else above) / "include/ggml.h"
    return path.read_text("utf-8") if path.is_file() else missing(f"needs {path}")


def test_no_builder_is_missing(libggml):
    makers = set(re.findall(r"struct ggml_tensor\s*\*\s*ggml_(\w+)\s*\(", header(libggml)))
    assert {"add", "conv_3d", "rope_ext_inplace"} <= makers
    absent = {name for name in makers if not hasattr(gg, name)}
    assert {name for name in absent if not re.fullmatch("|".join(LEFT_OUT.values()), name)} == set()


@pytest.mark.parametrize(("source", "result"), [("f16", "f32"), ("q8_0", "f16"), ("bf16", "q8_0")])
def test_add_cast(device, source, result):
    values = np.r_[-127, np.arange(31)]  # whole numbers up to 127 are exact in each of these types
    node = gg.add_cast(gg.tensor(values, source), gg.tensor(np.r_[0, np.ones(31)]), result)
    assert node.type == result
    np.testing.assert_array_equal(run_on(device, node), np.r_[-127, np.arange(1, 32)])


def test_a_type_that_is_only_read_can_be_added_to_with_a_cast():
    a, b = gg.new_tensor("q4_K", [256]), gg.new_tensor("f32", [256])
    assert gg.supports_op("cpu", gg.add_cast(a, b, "f32"))
    with pytest.raises(gg.GraphError, match="cannot quantise to q4_K"):
        gg.add(a, b)


def test_leaves_and_views_by_ggmls_names():
    a = gg.transpose(gg.new_tensor_3d("f16", 4, 3, 2))
    assert gg.dup_tensor(a).layout == gg.new_tensor("f16", [3, 4, 2]).layout
    assert (gg.view_tensor(a).layout, gg.view_tensor(a).root) == (a.layout, a.root)
    made = gg.new_tensor_1d("f32", 5), gg.new_tensor_2d("f32", 5, 1), gg.new_tensor_4d("f32", 5, 4, 3, 2, "x")
    assert [each.shape for each in made] == [(5,), (1, 5), (2, 3, 4, 5)]


def test_every_builder_refuses_an_array_in_place_of_a_tensor():
    assert gg.top_k in BUILDERS
    for builder in BUILDERS:
        parameters = inspect.signature(builder).parameters
        arguments = {name: plausible(each) for name, each in parameters.items()}
        for name in [name for name, each in parameters.items() if "Tensor" in str(each.annotation)]:
            with pytest.raises(gg.GraphError):
                builder(**arguments | {name: np.ones((2, 2))})


@pytest.mark.parametrize("bad", [np.ones((2, 2)), "no", {1: 2}, 10**400], ids=lambda bad: type(bad).__name__)
def test_every_builder_refuses_what_is_no_flag_number_or_type(bad):
    for builder in BUILDERS:
        parameters = inspect.signature(builder).parameters
        arguments = {name: plausible(each) for name, each in parameters.items()}
        for name, each in parameters.items():
            if each.annotation in (bool, float) or name.endswith("type"):
                with pytest.raises(gg.GraphError):
                    builder(**arguments | {name: bad})


def test_a_word_does_not_count_as_true():
    square, positions = gg.new_tensor("f32", [2, 2]), gg.new_tensor("i32", [1])
    with pytest.raises(gg.GraphError, match="left must be true or false, got 'no'"):
        gg.solve_tri(square, square, left="no")
    with pytest.raises(gg.GraphError, match="truncate must be true or false, got 'no'"):
        gg.rope_ext(square, positions, None, 2, truncate="no")
    with pytest.raises(gg.GraphError, match="inplace must be true or false, got 'no'"):
        gg.leaky_relu(square, 0.1, inplace="no")
