import ggmlops as gg


def REPEAT():
    return gg.repeat(gg.tensor([1.0, 2.0]), [4, 2]), [[1, 2, 1, 2], [1, 2, 1, 2]]


def REPEAT_BACK():
    return gg.repeat_back(gg.tensor([1.0, 2.0, 10.0, 20.0]), [2]), [11, 22]
