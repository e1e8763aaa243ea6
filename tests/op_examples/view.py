import ggmlops as gg


def RESHAPE():
    return gg.reshape(gg.tensor([1, 2, 3, 4, 5, 6]), [3, 2]), [[1, 2, 3], [4, 5, 6]]


def VIEW():
    a = gg.tensor([[1, 2, 3], [4, 5, 6]])
    return gg.view_2d(a, 2, 2, a.nb[1], offset=4), [[2, 3], [5, 6]]


def PERMUTE():
    row = gg.tensor([[[1, 2, 3]]])
    return gg.permute(row, 2, 0, 1, 3), [[[1]], [[2]], [[3]]]


def TRANSPOSE():
    return gg.transpose(gg.tensor([[1, 2, 3], [4, 5, 6]])), [[1, 4], [2, 5], [3, 6]]
