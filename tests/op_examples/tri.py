import ggmlops as gg


def DIAG():
    return gg.diag(gg.tensor([1.0, 2.0])), [[1, 0], [0, 2]]


def TRI():
    return gg.tri(gg.tensor([[1.0, 2.0], [3.0, 4.0]]), "lower_diag"), [[1, 0], [3, 4]]


def SOLVE_TRI():
    a, b = gg.tensor([[2.0, 0.0], [1.0, 4.0]]), gg.tensor([[6.0], [11.0]])
    return gg.solve_tri(a, b), [[3], [2]]
