import ggmlops as gg


def DIAG():
    return gg.diag(gg.tensor([1.0, 2.0])), [[1, 0], [0, 2]]


def TRI():
    return gg.tri(gg.tensor([[1.0, 2.0], [3.0, 4.0]]), "lower_diag"), [[1, 0], [3, 4]]


def ROLL():
    a = gg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    return gg.roll(a, 1, -1), [[6, 4, 5], [3, 1, 2]]
