import ggmlops as gg


def FILL():
    return gg.fill(gg.tensor([1.0, 2.0, 3.0]), 0.5), [0.5, 0.5, 0.5]


def ARANGE():
    return gg.arange(1, 3, 0.5), [1, 1.5, 2, 2.5]


def TIMESTEP_EMBEDDING():
    node = gg.timestep_embedding(gg.tensor([0.0, 1.0]), dim=5, max_period=100)
    return node, [[1, 1, 0, 0, 0], [0.5403, 0.995, 0.8415, 0.0998, 0]]
