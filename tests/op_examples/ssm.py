from math import e, log

import ggmlops as gg


def SSM_CONV():
    channels, taps = gg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), gg.tensor([[10.0, 1.0], [1.0, -1.0]])
    return gg.ssm_conv(channels, taps), [[12, -1], [23, -1]]


def SSM_SCAN():
    # Two tokens. softplus(dt) is 1, so each halves the state and adds B * x.
    s, x, dt = gg.tensor([4.0, 8.0]), gg.tensor([[[1.0]], [[2.0]]]), gg.tensor([[log(e - 1)]] * 2)
    A, B, C = gg.tensor([-log(2)]), gg.tensor([[[1.0, 2.0]]] * 2), gg.tensor([[[1.0, 10.0]]] * 2)
    return gg.ssm_scan(s, x, dt, A, B, C, gg.tensor([0], "i32")), [63, 73.5, 3.5, 7]
