import ggmlops as gg


def GET_ROWS():
    table = gg.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
    return gg.get_rows(table, gg.tensor([2, 0])), [[4, 5], [0, 1]]


def SET_ROWS():
    cache, rows = gg.tensor([[0, 0], [0, 0], [0, 0]], "f16"), gg.tensor([[1.0, 2.0], [3.0, 4.0]])
    return gg.set_rows(cache, rows, gg.tensor([2, 0])), [[3, 4], [0, 0], [1, 2]]


def GET_ROWS_BACK():
    gradient = gg.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    return gg.get_rows_back(gradient, gg.tensor([2, 0, 2]), [2, 3]), [[3, 4], [0, 0], [6, 8]]
