"""The wording for products and attention, which `codegen.gpu` writes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ggmlops.codegen.expr import Expr
from ggmlops.codegen.gpu.printer import Cell, GroupPrinter, Shared
from ggmlops.runtime.task import Operand

from .printer import TYPE_NAMES, Program, WgslPrinter

_SIDE = 16  # WebGPU promises groups of 256
_VOTE = """var<workgroup> votes: atomic<i32>;

fn vote(condition: bool, item: i32) -> i32 {
    workgroupBarrier();
    if item == 0 { atomicStore(&votes, 0); }
    workgroupBarrier();
    if condition { atomicStore(&votes, 1); }
    workgroupBarrier();
    return atomicLoad(&votes);
}"""


class _Printer(GroupPrinter, WgslPrinter):
    side = _SIDE

    def __init__(self, shared_memory: int) -> None:
        super().__init__()
        self.shared_memory = shared_memory

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    def declare(self, name: str, text: str, expr: Expr) -> None:
        self.line(f"let {name} = {text};")

    def declare_total(self, name: str, text: str, expr: Expr) -> None:
        super().declare(name, text, expr)

    def declare_shared(self, array: Shared, count: int) -> None:
        """Quads may hold any bits, which a compiler need not keep in a float."""
        entry = "vec4<i32>" if array.width > 1 else "f32"
        self.declarations.append(f"var<workgroup> {array.name}: array<{entry}, {count}>;")

    def declare_cell(self, cell: Cell, text: str) -> None:
        self.line(f"var {cell.name}: {TYPE_NAMES[cell.initial.kind]} = {text};")

    def declare_quad(self, name: str, text: str) -> None:
        self.line(f"let {name} = bitcast<vec4<f32>>({text});")

    def quad(self, names: Sequence[str]) -> str:
        return f"bitcast<vec4<i32>>(vec4({', '.join(names)}))"

    def store_quad(self, operand: Operand, number: Expr, words: Sequence[Expr]) -> None:
        self._written.append(operand)
        self._in_quads.add(operand)
        place, *names = map(self.emit, (number, *words))
        self.line(f"set_quad{self.position(operand)}({place}, vec4({', '.join(names)}));")

    def vote(self, condition: str) -> str:
        self.declarations += [_VOTE] * (_VOTE not in self.declarations)
        return f"vote({condition}, item)"

    def loop_of(self, counter: str, count: str, most: int) -> AbstractContextManager[None]:
        return self.loop(f"var {counter} = 0; {counter} < {count}; {counter}++", most)


def program(kernel: Callable[[Any, GroupPrinter], None], task: Any, shared_memory: int) -> Program:
    printer = _Printer(shared_memory)
    printer.write_out(kernel, task)
    return printer.program(printer.items, printer.groups)
