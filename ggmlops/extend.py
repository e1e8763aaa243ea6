"""All that an op, a formula kernel or a backend needs from outside the package. See docs/extending.md."""

from .backend import Backend, Call, Capabilities, Copy, Coverage, Device, DeviceInfo, Region, Verdict
from .checking.cases import to_record
from .descriptors import Draft, Op, Result, require
from .discovery import register_backend
from .kernels.elementwise import elementwise
from .kernels.expr import (
    INDEX,
    Expr,
    arg,
    fma,
    fold,
    over_row,
    real,
    to_float,
    to_int,
    where,
)
from .kernels.expr import largest as maximum
from .kernels.expr import smallest as minimum
from .kernels.functions import cos, exp, fabs, floor, log, sigmoid, sin, sqrt, tanh
from .kernels.tasks import Map, Strided, views
from .ops.sampling import sources as sample_sources
from .own_ops import register_op
from .params import Param
from .types import FLOATS, INTEGERS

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
