import ggmlops as gg


def ACC():
    a, b = gg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), gg.tensor([[10.0], [20.0]])
    return gg.acc(a, b, *a.nb[1:], offset=4), [[1, 12, 3], [4, 25, 6]]


def SET():
    a = gg.tensor([[1, 2, 3], [4, 5, 6]])
    return gg.set_1d(a, gg.tensor([8, 9]), offset=8), [[1, 2, 8], [9, 5, 6]]
