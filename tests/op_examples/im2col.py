import ggmlops as gg


def POOL_1D():
    return gg.pool_1d(gg.tensor([1.0, 3.0, 5.0, 7.0]), "avg", 2, 2, 1), [1, 4, 7]


def POOL_2D():
    a = gg.tensor([[1.0, 5.0, 2.0], [4.0, 3.0, 0.0]])
    return gg.pool_2d(a, "max", 2, 2, 1, 1, 0.5, 0), [[5, 5, 2]]


def POOL_2D_BACK():
    gradient, a = gg.tensor([[10.0, 20.0]]), gg.tensor([[1.0, 5.0, 2.0], [4.0, 3.0, 5.0]])
    return gg.pool_2d_back(gradient, a, "max", 2, 2, 1, 1), [[0, 30, 0], [0, 0, 0]]


def COL2IM_1D():
    windows = gg.tensor([[1.0, 2.0, 3.0], [10.0, 20.0, 30.0]])
    return gg.col2im_1d(windows, s0=2, oc=1), [[1, 2, 13, 20, 30]]


def CONV_TRANSPOSE_1D():
    kernel, signal = gg.tensor([[[1.0, 2.0, 3.0]]]), gg.tensor([[1.0, 10.0]])
    return gg.conv_transpose_1d(kernel, signal, 2), [[1, 2, 13, 20, 30]]


def IM2COL_BACK():
    gradient, kernel = gg.tensor([[1.0, 2.0], [10.0, 20.0]]), gg.tensor([0.0, 0.0])
    return gg.im2col_back(gradient, kernel, [3], 1, 0, 0, 0, 1, 0, False), [1, 12, 20]


def IM2COL_3D():
    kernel, volume = gg.tensor([[[0.0]], [[0.0]]]), gg.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
    return gg.im2col_3d(kernel, volume, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1, "f32"), [[[[1, 3], [2, 4]]]]


def CONV_3D():
    kernel, volume = gg.tensor([[[1.0]], [[10.0]]]), gg.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
    return gg.conv_3d_direct(kernel, volume, 1, 1, 1, 0, 0, 0, 1, 1, 1, c=1, n=1, oc=1), [[[[31, 42]]]]


def IM2COL():
    kernel, signal = gg.tensor([[0.0, 0.0]]), gg.tensor([[1.0, 2.0, 3.0]])
    return gg.im2col(kernel, signal, 1, 0, 0, 0, 1, 0, False, "f32"), [[1, 2], [2, 3]]


def CONV_2D():
    kernel, image = gg.tensor([[[[1.0, 10.0]]]]), gg.tensor([[[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]])
    return gg.conv_2d_direct(kernel, image), [[[[21, 32], [54, 65]]]]


def CONV_2D_DW():
    kernels = gg.tensor([[[[1.0, 1.0]]], [[[1.0, -1.0]]]])
    channels = gg.tensor([[[[1.0, 2.0, 4.0]], [[1.0, 2.0, 4.0]]]])
    return gg.conv_2d_dw_direct(kernels, channels), [[[[3, 6]], [[-1, -2]]]]


def CONV_TRANSPOSE_2D():
    kernel, image = gg.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), gg.tensor([[[[1.0, 10.0]]]])
    return gg.conv_transpose_2d_p0(kernel, image, stride=2), [[[[1, 2, 10, 20], [3, 4, 30, 40]]]]


def UPSCALE():
    return gg.upscale(gg.tensor([[0.0, 4.0]]), 2, "bilinear"), [[0, 1, 3, 4], [0, 1, 3, 4]]
