import ggmlops as gg


def MUL_MAT_ID():
    experts = gg.tensor([[[1.0, 0.0]], [[0.0, 1.0]], [[1.0, 1.0]]])
    tokens, ids = gg.tensor([[[1.0, 2.0]], [[10.0, 20.0]]]), gg.tensor([[2, 0], [1, 2]])
    return gg.mul_mat_id(experts, tokens, ids), [[[3], [1]], [[20], [30]]]


def OUT_PROD():
    return gg.out_prod(gg.tensor([1.0, 2.0, 3.0]), gg.tensor([1.0, 10.0])), [[1, 2, 3], [10, 20, 30]]


def LIGHTNING_INDEXER():
    q, k = gg.tensor([[1.0, 0.0], [0.0, 1.0]]), gg.tensor([[[2.0, 3.0]], [[-2.0, 1.0]]])
    weights, mask = gg.tensor([1.0, 10.0]), gg.tensor([0.0, -1.0], "f16")
    return gg.lightning_indexer(q, k, weights, mask), [[[[32, 9]]]]
