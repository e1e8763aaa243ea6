"""All that an op, a formula kernel or a backend needs from outside the package. See docs/extending.md."""

from .codegen.elementwise import elementwise
from .codegen.expr import INDEX, Expr, arg, fma, fold, over_row, real, to_float, to_int, where
from .codegen.expr import largest as maximum
from .codegen.expr import smallest as minimum
from .codegen.functions import cos, exp, fabs, floor, log, sigmoid, sin, sqrt, tanh
from .codegen.map import Map
from .codegen.strided import Strided, views
from .core.descriptors import Draft, Op, Result, require
from .core.params import Param
from .core.types import FLOATS, INTEGERS
from .interop.own_ops import register_op
from .interop.pytorch import register_torch_rule
from .interop.records import to_record
from .ops.common.samples import sources as sample_sources
from .runtime.backend import Backend, Call, Capabilities, Copy, Coverage, Device, DeviceInfo, Region, Verdict
from .runtime.discovery import register_backend

__all__ = [
    "FLOATS",
    "INDEX",
    "INTEGERS",
    "Backend",
    "Call",
    "Capabilities",
    "Copy",
    "Coverage",
    "Device",
    "DeviceInfo",
    "Draft",
    "Expr",
    "Map",
    "Op",
    "Param",
    "Region",
    "Result",
    "Strided",
    "Verdict",
    "arg",
    "cos",
    "elementwise",
    "exp",
    "fabs",
    "floor",
    "fma",
    "fold",
    "log",
    "maximum",
    "minimum",
    "over_row",
    "real",
    "register_backend",
    "register_op",
    "register_torch_rule",
    "require",
    "sample_sources",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "to_float",
    "to_int",
    "to_record",
    "views",
    "where",
]
