import ggmlops as gg


def MUL_MAT():
    weights, x = gg.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), gg.tensor([[1.0, 10.0]])
    return gg.mul_mat(weights, x), [[21, 43, 65]]


def OUT_PROD():
    return gg.out_prod(gg.tensor([1.0, 2.0, 3.0]), gg.tensor([1.0, 10.0])), [[1, 2, 3], [10, 20, 30]]
