import ggmlops as gg


def ROPE():
    head = gg.tensor([[[1.0, 0.0, 1.0, 0.0, 7.0]]])  # at position 2 its pairs turn by 2 and by 0.02
    return gg.rope(head, gg.tensor([2]), n_dims=4), [[[-0.4161, 0.9093, 0.9998, 0.02, 7]]]


def ROPE_BACK():
    gradient = gg.tensor([[[1.0, 1.0, 0.0, 0.0]]])
    node = gg.rope_ext_back(gradient, gg.tensor([2]), None, n_dims=4, mode="neox")
    return node, [[[-0.4161, 0.9998, -0.9093, -0.02]]]
