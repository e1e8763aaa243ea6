import ggmlops as gg


def MUL_MAT_ID():
    experts = gg.tensor([[[1.0, 0.0]], [[0.0, 1.0]], [[1.0, 1.0]]])
    tokens, ids = gg.tensor([[[1.0, 2.0]], [[10.0, 20.0]]]), gg.tensor([[2, 0], [1, 2]])
    return gg.mul_mat_id(experts, tokens, ids), [[[3], [1]], [[20], [30]]]
