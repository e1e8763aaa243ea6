"""What a product does with each of its sums, as a function in CUDA C."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, NoReturn

import numpy as np

from ggmlops.codegen.expr import INDEX, Expr
from ggmlops.codegen.functions import PRIMITIVES
from ggmlops.codegen.map import Map
from ggmlops.codegen.matmul import PRODUCT, SECOND_PRODUCT
from ggmlops.codegen.printer import OPERATORS, Printer

_VALUES = {"float": "float", "int": "Index", "bool": "bool"}
_STORED = {
    "f32": "float",
    "f16": "u16",
    "bf16": "u16",
    "i8": "signed char",
    "i16": "short",
    "i32": "int",
    "i64": "i64",
}


class Epilogue(NamedTuple):
    """`epilogue(...)` does the loads, and returns a function that does the stores.

    Its `Operands` are a pointer for each of the task's, and then `numbers`, all of 64 bits.
    """

    source: str
    numbers: list[int]


class _Printer(Printer):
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
        self.line(f"{_VALUES[expr.kind]} {name} = {text};")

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

    def over_row(self, expr: Expr) -> NoReturn:
        raise AssertionError("fusion gives a product no loops")

    def spread(self, value: str, expr: Expr) -> NoReturn:
        self.over_row(expr)


@lru_cache(maxsize=4096)
def epilogue(task: Map) -> Epilogue:
    printer = _Printer(task)
    for expr, name in zip(
        (PRODUCT, SECOND_PRODUCT, *INDEX), ("sum", "second_sum", "i0", "i1", "i2", "i3"), strict=False
    ):
        printer.bind(expr, name)
    printer.row()
    pointers = [(f"p{k}", _STORED[operand.type]) for k, operand in enumerate(task.operands)]
    lines = [
        f"using Index = {'i64' if task.needs_64_bits else 'int'};",
        "struct Operands {",
        *(f"    {type}* {name};" for name, type in pointers),
        f"    i64 numbers[{len(printer.numbers) + 1}];",
        "};",
        "__device__ inline auto epilogue(",
        "    const Operands& operands, float sum, float second_sum, Index i0, Index i1, Index i2, Index i3",
        ") {",
        *(f"    {type}* {name} = operands.{name};" for name, type in pointers),
        *printer.lines,
        f"    return [=] {{ {' '.join(printer.deferred)} }};",
        "}",
    ]
    return Epilogue("\n".join(lines), [*printer.numbers, 0])  # C has no empty arrays
