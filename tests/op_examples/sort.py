from math import inf

import ggmlops as gg


def ARGMAX():
    rows = gg.tensor([[1.0, 5.0, 2.0], [7.0, 0.0, 7.0]])
    return gg.argmax(rows), [1, 0]


def ARGSORT():
    row = gg.tensor([3.0, 1.0, 3.0, 2.0])
    return gg.argsort(row, "desc"), [0, 2, 3, 1]


def TOP_K():
    row = gg.tensor([1.0, 4.0, 9.0, 4.0, 0.0])
    return gg.top_k(row, 2), [2, 1]


def TOP_K_MASK():
    mask, picks = gg.tensor([1.0, 2.0, 3.0, 4.0]), gg.tensor([3, -1, 1], "i32")
    return gg.top_k_mask(mask, picks), [-inf, 2, -inf, 4]
