import ggmlops as gg


def REGLU():
    gates_then_values = gg.tensor([-1.0, 2.0, 2.0, -1.0])
    return gg.reglu(gates_then_values), [0, -2]


def GEGLU():
    gates_then_values = gg.tensor([-1.0, 2.0, 2.0, -1.0])
    return gg.geglu(gates_then_values), [-0.3176, -1.9546]


def SWIGLU():
    gates_then_values = gg.tensor([-1.0, 2.0, 2.0, -1.0])
    return gg.swiglu(gates_then_values), [-0.5379, -1.7616]


def GEGLU_ERF():
    gates_then_values = gg.tensor([-1.0, 2.0, 2.0, -1.0])
    return gg.geglu_erf(gates_then_values), [-0.3173, -1.9545]


def GEGLU_QUICK():
    gates_then_values = gg.tensor([-1.0, 2.0, 2.0, -1.0])
    return gg.geglu_quick(gates_then_values), [-0.3084, -1.9357]


def SWIGLU_OAI():
    gate, value = gg.tensor([-1.0, 9.0]), gg.tensor([1.0, -9.0])
    return gg.swiglu_oai(gate, value, alpha=1.702, limit=2), [-0.3084, -1.9357]


def SWIGLU_CLAMP():
    gate, value = gg.tensor([-1.0, 9.0]), gg.tensor([1.0, -9.0])
    return gg.swiglu_clamp(gate, value, limit=2), [-0.2689, -3.5232]
