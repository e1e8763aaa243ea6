import ggmlops as gg


def CONV_TRANSPOSE_1D():
    kernel, signal = gg.tensor([[[1.0, 2.0, 3.0]]]), gg.tensor([[1.0, 10.0]])
    return gg.conv_transpose_1d(kernel, signal, 2), [[1, 2, 13, 20, 30]]


def CONV_TRANSPOSE_2D():
    kernel, image = gg.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), gg.tensor([[[[1.0, 10.0]]]])
    return gg.conv_transpose_2d_p0(kernel, image, stride=2), [[[[1, 2, 10, 20], [3, 4, 30, 40]]]]
