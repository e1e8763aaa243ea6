import ggmlops as gg


def CONCAT():
    a, b = gg.tensor([[1, 2], [3, 4]]), gg.tensor([[5], [6]])
    return gg.concat(a, b, 0), [[1, 2, 5], [3, 4, 6]]


def GET_ROWS():
    table = gg.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
    return gg.get_rows(table, gg.tensor([2, 0])), [[4, 5], [0, 1]]


def SET_ROWS():
    cache, rows = gg.tensor([[0, 0], [0, 0], [0, 0]], "f16"), gg.tensor([[1.0, 2.0], [3.0, 4.0]])
    return gg.set_rows(cache, rows, gg.tensor([2, 0])), [[3, 4], [0, 0], [1, 2]]
