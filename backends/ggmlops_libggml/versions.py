"""Where versions of ggml lay an op out differently. A library shows its side by the functions it exports."""

from ggmlops.core.tensor import Tensor

from .library import Library

# Words of op_params, and the function that came with each. A library without that would ignore the word.
_WORDS = {
    "PAD": {8: "ggml_pad_ext_circular"},
    "MUL_MAT": {1: "ggml_mul_mat_set_hint", 3: "ggml_prec_set_src"},
    "FLASH_ATTN_EXT": {4: "ggml_flash_attn_ext_set_n_kv_max"},
    "ROPE": {3: "ggml_rope_set_truncate", 15: "ggml_rope_set_offset"},
    "ROPE_BACK": {3: "ggml_rope_set_truncate", 15: "ggml_rope_set_offset"},
}
_SOURCES = {"FLASH_ATTN_EXT": {5: "ggml_flash_attn_ext_rows"}}  # likewise
_CHANGED_IN_1_0 = ("SSM_SCAN", "GATED_DELTA_NET")  # with no new function to tell by


def other_layout(library: Library, node: Tensor) -> str | None:
    """How the library's form of this node is not ours, if it is not."""
    if node.op.name in _CHANGED_IN_1_0 and not library.ask("exports", "ggml_clamp_inplace"):  # new in 1.0
        return "its state and parameters changed in ggml 1.0"
    for field, table, values in (("op_params", _WORDS, node.op_params), ("src", _SOURCES, node.src)):
        for index, function in table.get(node.op.name, {}).items():
            if any(values[index : index + 1]) and not library.ask("exports", function):
                return f"it has no {function}, and would ignore {field}[{index}]"
    return None
