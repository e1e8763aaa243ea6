import ggmlops as gg


def DSV4_HC_COMB():
    mixes = gg.tensor([0.0] * 8 + [1.0, 0, 0, 0] + [0, 1, 0, 0] + [0, 0, 0, 1] + [0, 0, 1, 0])
    node = gg.dsv4_hc_comb(mixes, gg.tensor([0, 0, 1.9459]), gg.tensor([0.0] * 24), eps=0, n_iter=2)  # log 7
    return node, [[[0.7, 0.1, 0.1, 0.1], [0.1, 0.7, 0.1, 0.1], [0.1, 0.1, 0.1, 0.7], [0.1, 0.1, 0.7, 0.1]]]


def DSV4_HC_PRE():
    streams = gg.tensor([[[1.0, 2.0], [3.0, 4.0]]])
    return gg.dsv4_hc_pre(streams, gg.tensor([10.0, 1.0])), [[13, 24]]


def DSV4_HC_POST():
    streams, swap = gg.tensor([[[1.0, 2.0], [3.0, 4.0]]]), gg.tensor([[0.0, 1.0], [1.0, 0.0]])
    return gg.dsv4_hc_post(gg.tensor([10.0, 20.0]), streams, gg.tensor([1.0, 2.0]), swap), [
        [[13, 24], [21, 42]]
    ]
