import ggmlops as gg


def FLASH_ATTN_EXT():
    q, k = gg.tensor([[1.0, 0.0]]), gg.tensor([[0.0, 5.0], [2.0, 5.0], [9.0, 9.0]])
    v, mask = gg.tensor([[1.0, 0.0], [0.0, 1.0], [7.0, 7.0]]), gg.tensor([0, 0, float("-inf")], "f16")
    return gg.flash_attn_ext(q, k, v, mask, scale=0.5), [[[0.2689, 0.7311]]]
