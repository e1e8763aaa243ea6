import ggmlops as gg


def ABS():
    return gg.abs(gg.tensor([-2.0, 0.0, 1.5])), [2, 0, 1.5]


def SGN():
    return gg.sgn(gg.tensor([-2.0, 0.0, 1.5])), [-1, 0, 1]


def NEG():
    return gg.neg(gg.tensor([-2.0, 0.0, 1.5])), [2, 0, -1.5]


def STEP():
    return gg.step(gg.tensor([-2.0, 0.0, 1.5])), [0, 0, 1]


def RELU():
    return gg.relu(gg.tensor([-2.0, 0.0, 1.5])), [0, 0, 1.5]


def FLOOR():
    return gg.floor(gg.tensor([-1.5, 0.5, 2.0])), [-2, 0, 2]


def CEIL():
    return gg.ceil(gg.tensor([-1.5, 0.5, 2.0])), [-1, 1, 2]


def ROUND():
    return gg.round(gg.tensor([-1.5, 0.5, 2.4])), [-2, 1, 2]


def TRUNC():
    return gg.trunc(gg.tensor([-1.5, 0.5, 2.0])), [-1, 0, 2]


def SQR():
    return gg.sqr(gg.tensor([-2.0, 0.0, 1.5])), [4, 0, 2.25]


def SQRT():
    return gg.sqrt(gg.tensor([0.0, 2.0, 9.0])), [0, 1.4142, 3]


def LOG():
    return gg.log(gg.tensor([0.5, 1.0, 10.0])), [-0.6931, 0, 2.3026]


def TANH():
    return gg.tanh(gg.tensor([-1.0, 0.0, 2.0])), [-0.7616, 0, 0.964]


def ELU():
    return gg.elu(gg.tensor([-1.0, 0.0, 2.0])), [-0.6321, 0, 2]


def SIGMOID():
    return gg.sigmoid(gg.tensor([-1.0, 0.0, 2.0])), [0.2689, 0.5, 0.8808]


def GELU():
    return gg.gelu(gg.tensor([-1.0, 0.0, 2.0])), [-0.1588, 0, 1.9546]


def GELU_QUICK():
    return gg.gelu_quick(gg.tensor([-1.0, 0.0, 2.0])), [-0.1542, 0, 1.9357]


def GELU_ERF():
    return gg.gelu_erf(gg.tensor([-1.0, 0.0, 2.0])), [-0.1587, 0, 1.9545]


def SILU():
    return gg.silu(gg.tensor([-1.0, 0.0, 2.0])), [-0.2689, 0, 1.7616]


def HARDSWISH():
    return gg.hardswish(gg.tensor([-1.0, 0.0, 2.0])), [-0.3333, 0, 1.6667]


def HARDSIGMOID():
    return gg.hardsigmoid(gg.tensor([-1.0, 0.0, 2.0])), [0.3333, 0.5, 0.8333]


def EXP():
    return gg.exp(gg.tensor([-1.0, 0.0, 2.0])), [0.3679, 1, 7.3891]


def EXPM1():
    return gg.expm1(gg.tensor([-1.0, 0.0, 2.0])), [-0.6321, 0, 6.3891]


def SOFTPLUS():
    return gg.softplus(gg.tensor([-1.0, 0.0, 2.0])), [0.3133, 0.6931, 2.1269]


def SIN():
    return gg.sin(gg.tensor([-1.0, 0.0, 2.0])), [-0.8415, 0, 0.9093]


def COS():
    return gg.cos(gg.tensor([-1.0, 0.0, 2.0])), [0.5403, 1, -0.4161]


def LEAKY_RELU():
    return gg.leaky_relu(gg.tensor([-1.0, 0.0, 2.0]), 0.1), [-0.1, 0, 2]


def XIELU():
    x = gg.tensor([-1.0, 0.0, 2.0])
    return gg.xielu(x, alpha_n=0, alpha_p=0, beta=0.5, eps=0), [-0.0611, 0, 3.7726]


def SCALE():
    return gg.scale_bias(gg.tensor([1.0, 2.0, 3.0]), 2, 0.5), [2.5, 4.5, 6.5]


def CLAMP():
    return gg.clamp(gg.tensor([-2.0, 0.5, 3.0]), 0, 1), [0, 0.5, 1]


def SILU_BACK():
    return gg.silu_back(gg.tensor([2.0, 2.0, 2.0]), gg.tensor([-1.0, 0.0, 1.0])), [0.1447, 1, 1.8553]


def SIGMOID_BACK():
    return gg.sigmoid_back(gg.tensor([2.0, 2.0]), gg.tensor([0.0, 1.0])), [0.5, 0.3932]
