import ggmlops as gg


def UPSCALE():
    return gg.upscale(gg.tensor([[0.0, 4.0]]), 2, "bilinear"), [[0, 1, 3, 4], [0, 1, 3, 4]]
