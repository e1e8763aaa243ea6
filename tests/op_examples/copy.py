import ggmlops as gg


def CPY():
    return gg.cast(gg.tensor([-1.5, 0.5, 2.9]), "i32"), [-1, 0, 2]


def CONT():
    columns = gg.transpose(gg.tensor([[1.0, 2.0], [3.0, 4.0]]))
    return gg.cont_1d(columns, 4), [1, 3, 2, 4]


def DUP():
    return gg.dup(gg.tensor([1.0, 2.0])), [1, 2]


def CONCAT():
    a, b = gg.tensor([[1, 2], [3, 4]]), gg.tensor([[5], [6]])
    return gg.concat(a, b, 0), [[1, 2, 5], [3, 4, 6]]
