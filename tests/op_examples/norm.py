import ggmlops as gg


def NORM():
    return gg.norm(gg.tensor([1.0, 2.0, 3.0]), 1e-6), [-1.2247, 0, 1.2247]


def RMS_NORM():
    return gg.rms_norm(gg.tensor([1.0, -7.0]), 1e-6), [0.2, -1.4]


def GROUP_NORM():
    channels = gg.tensor([[[1.0]], [[3.0]], [[10.0]], [[50.0]]])
    return gg.group_norm(channels, n_groups=2, eps=0), [[[-1]], [[1]], [[-1]], [[1]]]


def L2_NORM():
    return gg.l2_norm(gg.tensor([[3.0, 4.0], [0.0, 0.0]]), eps=1e-6), [[0.6, 0.8], [0, 0]]


def RMS_NORM_BACK():
    return gg.rms_norm_back(gg.tensor([1.0, 0.0]), gg.tensor([2.0, 2.0]), eps=0), [0.25, -0.25]
