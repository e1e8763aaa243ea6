import ggmlops as gg


def SUM():
    return gg.sum(gg.tensor([[1.0, 2.0], [3.0, 4.0]])), 10


def SUM_ROWS():
    return gg.sum_rows(gg.tensor([[1.0, 2.0], [3.0, 4.0]])), [[3], [7]]


def MEAN():
    return gg.mean(gg.tensor([[1.0, 2.0], [3.0, 4.0]])), [[1.5], [3.5]]


def COUNT_EQUAL():
    return gg.count_equal(gg.tensor([1, 2, 3]), gg.tensor([1, 0, 3])), 2
