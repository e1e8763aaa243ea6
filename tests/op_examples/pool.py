import ggmlops as gg


def POOL_1D():
    return gg.pool_1d(gg.tensor([1.0, 3.0, 5.0, 7.0]), "avg", 2, 2, 1), [1, 4, 7]


def POOL_2D():
    a = gg.tensor([[1.0, 5.0, 2.0], [4.0, 3.0, 0.0]])
    return gg.pool_2d(a, "max", 2, 2, 1, 1, 0.5, 0), [[5, 5, 2]]


def POOL_2D_BACK():
    gradient, a = gg.tensor([[10.0, 20.0]]), gg.tensor([[1.0, 5.0, 2.0], [4.0, 3.0, 5.0]])
    return gg.pool_2d_back(gradient, a, "max", 2, 2, 1, 1), [[0, 30, 0], [0, 0, 0]]
