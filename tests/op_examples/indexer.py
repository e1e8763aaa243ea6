import ggmlops as gg


def LIGHTNING_INDEXER():
    q, k = gg.tensor([[1.0, 0.0], [0.0, 1.0]]), gg.tensor([[[2.0, 3.0]], [[-2.0, 1.0]]])
    weights, mask = gg.tensor([1.0, 10.0]), gg.tensor([0.0, -1.0], "f16")
    return gg.lightning_indexer(q, k, weights, mask), [[[[32, 9]]]]
