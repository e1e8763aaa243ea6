import ggmlops as gg


def ADD():
    return gg.add(gg.tensor([[1.0, 2.0], [3.0, 4.0]]), gg.tensor([10.0, 20.0])), [[11, 22], [13, 24]]


def SUB():
    return gg.sub(gg.tensor([[1.0, 2.0], [3.0, 4.0]]), gg.tensor([[1.0], [3.0]])), [[0, 1], [0, 1]]


def MUL():
    return gg.mul(gg.tensor([1.0, 2.0, 3.0, 4.0]), gg.tensor([1.0, -1.0])), [1, -2, 3, -4]


def DIV():
    return gg.div(gg.tensor([1.0, 2.0, 3.0]), gg.tensor([4.0])), [0.25, 0.5, 0.75]


def ADD_ID():
    a, biases = gg.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), gg.tensor([[10.0, 20.0], [30.0, 40.0]])
    return gg.add_id(a, biases, gg.tensor([1, -1, 0])), [[31, 42], [3, 4], [15, 26]]
