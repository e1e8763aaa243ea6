import ggmlops as gg


def PAD():
    row = gg.tensor([1.0, 2.0, 3.0])
    return gg.pad_ext_circular(row, 1, 1), [3, 1, 2, 3, 1]


def PAD_REFLECT_1D():
    row = gg.tensor([1.0, 2.0, 3.0])
    return gg.pad_reflect_1d(row, 2, 1), [3, 2, 1, 2, 3, 2]


def ROLL():
    a = gg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    return gg.roll(a, 1, -1), [[6, 4, 5], [3, 1, 2]]
