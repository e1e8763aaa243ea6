import ggmlops as gg


def CUMSUM():
    row = gg.tensor([1.0, 2.0, 3.0, 4.0])
    return gg.cumsum(row), [1, 3, 6, 10]
