import ggmlops as gg


def COL2IM_1D():
    windows = gg.tensor([[1.0, 2.0, 3.0], [10.0, 20.0, 30.0]])
    return gg.col2im_1d(windows, s0=2, oc=1), [[1, 2, 13, 20, 30]]


def IM2COL_BACK():
    gradient, kernel = gg.tensor([[1.0, 2.0], [10.0, 20.0]]), gg.tensor([0.0, 0.0])
    return gg.im2col_back(gradient, kernel, [3], 1, 0, 0, 0, 1, 0, False), [1, 12, 20]


def IM2COL_3D():
    kernel, volume = gg.tensor([[[0.0]], [[0.0]]]), gg.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
    return gg.im2col_3d(kernel, volume, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1, "f32"), [[[[1, 3], [2, 4]]]]


def IM2COL():
    kernel, signal = gg.tensor([[0.0, 0.0]]), gg.tensor([[1.0, 2.0, 3.0]])
    return gg.im2col(kernel, signal, 1, 0, 0, 0, 1, 0, False, "f32"), [[1, 2], [2, 3]]
