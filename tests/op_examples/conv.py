import ggmlops as gg


def CONV_3D():
    kernel, volume = gg.tensor([[[1.0]], [[10.0]]]), gg.tensor([[[1.0, 2.0]], [[3.0, 4.0]]])
    return gg.conv_3d_direct(kernel, volume, 1, 1, 1, 0, 0, 0, 1, 1, 1, c=1, n=1, oc=1), [[[[31, 42]]]]


def CONV_2D():
    kernel, image = gg.tensor([[[[1.0, 10.0]]]]), gg.tensor([[[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]])
    return gg.conv_2d_direct(kernel, image), [[[[21, 32], [54, 65]]]]


def CONV_2D_DW():
    kernels = gg.tensor([[[[1.0, 1.0]]], [[[1.0, -1.0]]]])
    channels = gg.tensor([[[[1.0, 2.0, 4.0]], [[1.0, 2.0, 4.0]]]])
    return gg.conv_2d_dw_direct(kernels, channels), [[[[3, 6]], [[-1, -2]]]]
