import ggmlops as gg


def PAD():
    row = gg.tensor([1.0, 2.0, 3.0])
    return gg.pad_ext_circular(row, 1, 1), [3, 1, 2, 3, 1]


def PAD_REFLECT_1D():
    row = gg.tensor([1.0, 2.0, 3.0])
    return gg.pad_reflect_1d(row, 2, 1), [3, 2, 1, 2, 3, 2]
