import ggmlops as gg


def CPY():
    return gg.cast(gg.tensor([-1.5, 0.5, 2.9]), "i32"), [-1, 0, 2]


def CONT():
    columns = gg.transpose(gg.tensor([[1.0, 2.0], [3.0, 4.0]]))
    return gg.cont_1d(columns, 4), [1, 3, 2, 4]


def DUP():
    return gg.dup(gg.tensor([1.0, 2.0])), [1, 2]


def REPEAT():
    return gg.repeat(gg.tensor([1.0, 2.0]), [4, 2]), [[1, 2, 1, 2], [1, 2, 1, 2]]


def REPEAT_BACK():
    return gg.repeat_back(gg.tensor([1.0, 2.0, 10.0, 20.0]), [2]), [11, 22]
