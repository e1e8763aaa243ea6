"""The wording for a GPU's products and attention, which `codegen.gpu` writes."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ggmlops.codegen.expr import Expr
from ggmlops.codegen.gpu.printer import Cell, GroupPrinter, Shared
from ggmlops.core.types import TYPES

from .printer import C_TYPES, ClcPrinter
from .program import TILE_BYTES, Program, Tuning

_MOST_BYTES = 2**31 - 2**20  # that an index of 32 bits counts


class _Printer(GroupPrinter, ClcPrinter):
    shared_memory = TILE_BYTES

    def __init__(self, side: int, is_wide: bool) -> None:
        super().__init__()
        self.side = side
        self.is_wide = is_wide
        self.attributes = f" __attribute__((reqd_work_group_size({self.items}, 1, 1)))"
        self.line("index item = get_local_id(0), group = get_group_id(0);")

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        """An index of 64 bits that does not fit is out of range in any case."""
        text = super().load(expr, address, when)
        return f"convert_int_sat({text})" if expr.detail.operand.type == "i64" and not self.is_wide else text

    def barrier(self) -> None:
        self.line("barrier(CLK_LOCAL_MEM_FENCE);")

    def declare_shared(self, array: Shared, count: int) -> None:
        self.lines.insert(0, f"    local float{'4' * (array.width > 1)} {array.name}[{count}];")

    def declare_cell(self, cell: Cell, text: str) -> None:
        self.line(f"{C_TYPES[cell.initial.kind]} {cell.name} = {text};")

    def declare_quad(self, name: str, text: str) -> None:
        self.line(f"float4 {name} = {text};")

    def quad(self, names: Sequence[str]) -> str:
        return f"(float4)({', '.join(names)})"

    def vote(self, condition: str) -> str:
        self.lines.insert(0, f"    local int {(votes := self.fresh())};")
        for step in (f"if (item == 0) {votes} = 0;", f"if ({condition}) atomic_or(&{votes}, 1);"):
            self.barrier()
            self.line(step)
        self.barrier()
        return votes

    def loop_of(self, counter: str, count: str, most: int) -> AbstractContextManager[None]:
        self.line("#pragma unroll 1")
        return self.counted_loop(counter, count)


def program(kernel: Callable[[Any, GroupPrinter], None], task: Any, tuning: Tuning) -> Program:
    is_wide = any(each.size * TYPES[each.type].size > _MOST_BYTES for each in task.operands)
    printer = _Printer(math.isqrt(tuning.group), is_wide)
    printer.write_out(kernel, task)
    return printer.program(printer.items, printer.groups)
