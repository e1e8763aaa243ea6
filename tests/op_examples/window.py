import ggmlops as gg


def WIN_PART():
    image = gg.tensor([[[1.0], [2.0], [3.0]]])  # three pixels in a row
    return gg.win_part(image, 2), [[[[1], [2]], [[0], [0]]], [[[3], [0]], [[0], [0]]]]


def WIN_UNPART():
    windows = gg.tensor([[[[1.0], [2.0]], [[9.0], [9.0]]], [[[3.0], [9.0]], [[9.0], [9.0]]]])
    return gg.win_unpart(windows, w0=3, h0=1, w=2), [[[1], [2], [3]]]


def GET_REL_POS():
    table = gg.tensor([[10.0], [20.0], [30.0]])
    return gg.get_rel_pos(table, qh=2, kh=2), [[[20], [10]], [[30], [20]]]


def ADD_REL_POS():
    scores, pw, ph = gg.tensor([0.5, 0.5, 0.5, 0.5]), gg.tensor([1.0, 2.0]), gg.tensor([10.0, 20.0])
    return gg.add_rel_pos(scores, pw, ph), [11.5, 12.5, 21.5, 22.5]
