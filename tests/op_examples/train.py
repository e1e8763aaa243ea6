import ggmlops as gg


def CROSS_ENTROPY_LOSS():
    logits, labels = gg.tensor([[0.0, 0.0], [0.0, 9.0]]), gg.tensor([[1.0, 0.0], [1.0, 0.0]])
    return gg.cross_entropy_loss(logits, labels), 4.8466


def CROSS_ENTROPY_LOSS_BACK():
    logits, labels = gg.tensor([[0.0, 0.0], [0.0, 9.0]]), gg.tensor([[1.0, 0.0], [1.0, 0.0]])
    return gg.cross_entropy_loss_back(gg.tensor(1.0), logits, labels), [[-0.25, 0.25], [-0.4999, 0.4999]]


def OPT_STEP_SGD():
    weights, gradient = gg.tensor([1.0, 2.0]), gg.tensor([4.0, -4.0])
    return gg.opt_step_sgd(weights, gradient, gg.tensor([0.1, 0.5])), [0.55, 2.3]


def OPT_STEP_ADAMW():
    weights, gradient = gg.tensor([1.0, 2.0]), gg.tensor([4.0, -0.5])
    m, v = gg.tensor([0.0, 0.0]), gg.tensor([0.0, 0.0])
    first_step = gg.tensor([0.1, 0.9, 0.99, 1e-8, 0, 10, 100])
    return gg.opt_step_adamw(weights, gradient, m, v, first_step), [0.9, 2.1]
