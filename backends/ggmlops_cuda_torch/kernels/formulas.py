"""Formulas as functions in CUDA C: a product's epilogue, a sort's keys, and the wording for scans."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ggmlops.codegen.expr import INDEX, Expr
from ggmlops.codegen.functions import PRIMITIVES
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import PRODUCT, SECOND_PRODUCT
from ggmlops.codegen.printer import OPERATORS, Printer
from ggmlops.runtime.backend import Call
from ggmlops.runtime.task import Operand

from .nvrtc import address

VALUES = {"float": "float", "int": "Index", "bool": "bool"}
_STORED = {
    "f32": "float",
    "f16": "u16",
    "bf16": "u16",
    "i8": "signed char",
    "i16": "short",
    "i32": "int",
    "i64": "i64",
}


class Function(NamedTuple):
    """Its `Operands` are a pointer for each of the task's, and then `numbers`, all of 64 bits."""

    source: str
    operands: Sequence[Operand]
    numbers: list[int]

    def arguments(self, call: Call) -> Any:
        words = [address(each, call) for each in self.operands] + self.numbers
        return (ctypes.c_int64 * len(words))(*words)


class CudaPrinter(Printer):
    FORMS = OPERATORS | {
        "floordiv": "{0} / {1}",
        "where": "{0} ? {1} : {2}",
        "largest": "{0} == {0} ? ({1} < {0} ? {0} : {1}) : {0}",
        "fma": "fmaf({0}, {1}, {2})",
        "to_float": "(float){0}",
        "to_int": "(int){0}",
        "quotient": "__fdiv_rn({0}, {1})",
        "to_bits": "__float_as_int({0})",
        "from_bits": "__int_as_float((int){0})",
        **{name: name + "f({0})" for name in PRIMITIVES},
    }

    def __init__(self, task: Map) -> None:
        super().__init__(task)
        self.deferred: list[str] = []

    def constant(self, expr: Expr) -> str:
        if expr.kind == "float":
            return f"__uint_as_float({np.float32(expr.detail).view(np.uint32):#x})"
        return f"(Index){expr.detail}ll"

    def argument(self, expr: Expr) -> str:
        self.numbers.append(expr.detail)
        return f"(Index)operands.numbers[{len(self.numbers) - 1}]"

    def declare(self, name: str, text: str, expr: Expr) -> None:
        self.line(f"{VALUES[expr.kind]} {name} = {text};")

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        operand = expr.detail.operand
        raw = f"{self.pointer(operand)}[{address}]"
        raw = f"({when} ? {raw} : 0)" if when else raw
        return f"from_{operand.type}({raw})" if operand.type in ("f16", "bf16") else raw

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        operand = expr.detail.operand
        value = f"to_{operand.type}({value})" if operand.type in ("f16", "bf16") else value
        self.deferred.append(
            f"{f'if ({when}) ' if when else ''}{self.pointer(operand)}[{address}] = {value};"
        )

    def columns(self, body: Callable[[], None]) -> None:
        body()

    def over_row(self, expr: Expr) -> str:
        raise AssertionError("fusion gives a product no loops")

    def spread(self, value: str, expr: Expr) -> str:
        return self.over_row(expr)

    def function(self, name: str, parameters: Sequence[str], result: str) -> Function:
        task = self.task
        pointers = [(f"p{k}", _STORED[operand.type]) for k, operand in enumerate(task.operands)]
        lines = [
            f"using Index = {'i64' if task.needs_64_bits else 'int'};",
            "struct Operands {",
            *(f"    {type}* {name};" for name, type in pointers),
            f"    i64 numbers[{len(self.numbers) + 1}];",
            "};",
            f"__device__ inline auto {name}(const Operands& operands, {', '.join(parameters)}) {{",
            *(f"    {type}* {name} = operands.{name};" for name, type in pointers),
            *self.lines,
            f"    return {result};",
            "}",
        ]
        return Function("\n".join(lines), task.operands, [*self.numbers, 0])  # C has no empty arrays

    def parameters(self, *variables: Expr) -> list[str]:
        names = [f"x{k}" for k in range(len(variables))]
        for variable, name in zip(variables, names, strict=True):
            self.bind(variable, name)
        return [f"{VALUES[variable.kind]} {name}" for variable, name in zip(variables, names, strict=True)]


@lru_cache(maxsize=4096)
def epilogue(task: Map) -> Function:
    """`epilogue(operands, sum, second sum, indices)` does the loads, and returns what does the stores."""
    printer = CudaPrinter(task)
    parameters = printer.parameters(PRODUCT, SECOND_PRODUCT, *INDEX[:4])
    printer.row()
    return printer.function("epilogue", parameters, f"[=] {{ {' '.join(printer.deferred)} }}")


@lru_cache(maxsize=4096)
def value(task: Map) -> Function:
    """`value(operands, indices)` gives the task's one value."""
    printer = CudaPrinter(task)
    parameters = printer.parameters(*INDEX[: len(task.sizes)])
    return printer.function("value", parameters, printer.emit(*task.stores))
