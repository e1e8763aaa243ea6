"""Formulas as OpenCL C, and a whole kernel around them."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from ggmlops.codegen.expr import Expr
from ggmlops.codegen.functions import PRIMITIVES
from ggmlops.codegen.printer import OPERATORS, Printer

from .program import ENTRY, Program, text_of

C_TYPES = {"float": "float", "int": "index", "bool": "int"}


class ClcPrinter(Printer):
    FORMS = OPERATORS | {
        "floordiv": "{0} / {1}",
        "where": "{0} ? {1} : {2}",
        "largest": "{0} == {0} ? ({1} < {0} ? {0} : {1}) : {0}",
        "fma": "fma({0}, {1}, {2})",
        "to_float": "(float){0}",
        "to_int": "(int){0}",
        "quotient": "quotient({0}, {1})",
        "to_bits": "as_int({0})",
        "from_bits": "as_float((int){0})",
        "funnel": "(int)(upsample((uint){1}, (uint){0}) >> {2})",
        "low_i8": "(char){0}",
        "low_i16": "(short){0}",
        "low_f16": "from_f16({0})",
        **{name: name + "({0})" for name in PRIMITIVES},
    }
    is_wide = False  # whether an index has 64 bits
    attributes = ""

    def program(self, items: int, groups: int) -> Program:
        integer = np.int64 if self.is_wide else np.int32
        return Program(self._source(), self.operands, [integer(n) for n in self.numbers], groups, items)

    def _source(self) -> str:
        operands = self.operands
        args = [
            *(f"BUFFER(p{k})" for k in range(len(operands))),
            *(f"index a{k}" for k in range(len(self.numbers))),
        ]
        head = [
            text_of("prelude.cl"),
            f"typedef {'long' if self.is_wide else 'int'} index;",
            f"kernel{self.attributes} void {ENTRY}({', '.join(args)}) {{",
            *(f"    TYPED({operand.type}, p{k});" for k, operand in enumerate(operands)),
        ]
        return "\n".join([*head, *self.lines, "}"])

    def declare(self, name: str, text: str, expr: Expr) -> None:
        self.line(f"{C_TYPES[expr.kind]} {name} = {text};")

    def assign(self, name: str, text: str) -> None:
        self.line(f"{name} = {text};")

    def counted_loop(self, counter: str, count: str) -> AbstractContextManager[None]:
        return self.block(f"for (index {counter} = 0; {counter} < {count}; {counter}++) {{", "}")

    def only_if(self, condition: str) -> AbstractContextManager[None]:
        return self.block(f"if ({condition}) {{", "}")

    def constant(self, expr: Expr) -> str:
        if expr.kind != "float":
            return f"({expr.detail})"
        if math.isfinite(expr.detail):
            return f"({expr.detail!r}f)"
        return "NAN" if math.isnan(expr.detail) else "INFINITY" if expr.detail > 0 else "(-INFINITY)"

    def spread(self, value: str, expr: Expr) -> str:
        return value

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        operand = expr.detail.operand
        text = f"load_{operand.type}({self.pointer(operand)}, {address})"
        return f"{when} ? {text} : 0" if when else text

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        operand = expr.detail.operand
        text = f"store_{operand.type}({self.pointer(operand)}, {address}, {value});"
        self.line(f"if ({when}) {text}" if when else text)

    def columns(self, body: Callable[[], None]) -> None:
        raise NotImplementedError("only a Map's template has columns")

    def over_row(self, expr: Expr) -> str:
        raise NotImplementedError("only a Map's template has rows")
