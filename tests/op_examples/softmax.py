import ggmlops as gg


def SOFT_MAX():
    scores, mask = gg.tensor([0.0, 2.0, 9.0]), gg.tensor([0, 0, float("-inf")])
    return gg.soft_max_ext(scores, mask, 0.5), [0.2689, 0.7311, 0]


def SOFT_MAX_BACK():
    return gg.soft_max_ext_back(gg.tensor([1.0, 0.0]), gg.tensor([0.25, 0.75]), scale=2), [0.375, -0.375]
