import ggmlops as gg


def SUM():
    return gg.sum(gg.tensor([[1.0, 2.0], [3.0, 4.0]])), 10


def SUM_ROWS():
    return gg.sum_rows(gg.tensor([[1.0, 2.0], [3.0, 4.0]])), [[3], [7]]


def MEAN():
    return gg.mean(gg.tensor([[1.0, 2.0], [3.0, 4.0]])), [[1.5], [3.5]]


def COUNT_EQUAL():
    return gg.count_equal(gg.tensor([1, 2, 3]), gg.tensor([1, 0, 3])), 2


def GROUP_NORM():
    channels = gg.tensor([[[1.0]], [[3.0]], [[10.0]], [[50.0]]])
    return gg.group_norm(channels, n_groups=2, eps=0), [[[-1]], [[1]], [[-1]], [[1]]]


def L2_NORM():
    return gg.l2_norm(gg.tensor([[3.0, 4.0], [0.0, 0.0]]), eps=1e-6), [[0.6, 0.8], [0, 0]]
