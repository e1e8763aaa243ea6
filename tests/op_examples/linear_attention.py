from math import log

import ggmlops as gg


def RWKV_WKV6():
    k, v, r, tf, td = map(gg.tensor, ([1.0, 2.0], [3.0, 4.0], [1.0, 10.0], [1.0, 0.0], [0.5, 1.0]))
    state = gg.tensor([2.0, 4.0, 6.0, 8.0])
    return gg.rwkv_wkv6(k, v, r, tf, td, state), [[65, 88], [4, 6], [12, 16]]


def RWKV_WKV7():
    r, w, k, v = map(gg.tensor, ([1.0, 10.0], [0.5, 1.0], [1.0, 2.0], [3.0, 4.0]))
    a, b, state = map(gg.tensor, ([1.0, 0.0], [0.0, -1.0], [2.0, 4.0, 6.0, 8.0]))
    return gg.rwkv_wkv7(r, w, k, v, a, b, state), [[84, 107], [4, 8], [7, 10]]


def GATED_LINEAR_ATTN():
    k, v, q, g = map(gg.tensor, ([1.0, 2.0], [3.0, 4.0], [1.0, 10.0], [0.5, 1.0]))
    state = gg.tensor([2.0, 4.0, 6.0, 8.0])
    return gg.gated_linear_attn(k, v, q, g, state, 0.5), [[62, 83], [4, 6], [12, 16]]


def GATED_DELTA_NET():
    # The state halves, and with beta = 1 what it held for the key becomes v.
    q, k, v, g, beta = map(gg.tensor, ([2**0.5, 2**0.5], [1.0, 0.0], [5.0, 7.0], [-log(2)], [1.0]))
    state = gg.tensor([[2.0, 4.0], [6.0, 8.0]])
    return gg.gated_delta_net(q, k, v, g, beta, state), [[7, 11], [5, 2], [7, 4]]
