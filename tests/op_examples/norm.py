import ggmlops as gg


def NORM():
    return gg.norm(gg.tensor([1.0, 2.0, 3.0]), 1e-6), [-1.2247, 0, 1.2247]


def RMS_NORM():
    return gg.rms_norm(gg.tensor([1.0, -7.0]), 1e-6), [0.2, -1.4]


def SOFT_MAX():
    scores, mask = gg.tensor([0.0, 2.0, 9.0]), gg.tensor([0, 0, float("-inf")])
    return gg.soft_max_ext(scores, mask, 0.5), [0.2689, 0.7311, 0]
