"""Formulas as WGSL, and a whole shader around them.

A buffer is bound once, as words, since two bindings must not write the same memory. Each operand is a
binding's number and an offset, which is an argument.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ggmlops.codegen.expr import Expr
from ggmlops.codegen.functions import PRIMITIVES
from ggmlops.codegen.map import Map
from ggmlops.codegen.printer import OPERATORS, Printer
from ggmlops.core.integers import ceil_div
from ggmlops.core.types import TYPES
from ggmlops.runtime.task import CONSTANT, Operand

GROUPS_ACROSS = 32768  # an axis of a launch holds 65,535
TYPE_NAMES = {"float": "f32", "int": "i32", "bool": "bool"}
_FLOAT_TESTS = {"lt": "is_less", "le": "is_at_most", "eq": "is_equal"}
# What turns a type's bits into a value, and back.
_DECODED = {"f32": "float_of({})", "f16": "from_f16({})", "bf16": "float_of({} << 16u)"}
_ENCODED = {"f32": "bits_of({})", "f16": "to_f16({})", "bf16": "to_bf16({})"}
_ENTRY = """const GROUP = {items};

@compute @workgroup_size(GROUP)
fn run(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) invocation: u32) {{
    if numbers[0][1] == 0 {{ return; }}
    let item = i32(invocation);
    let group = i32(place.x + place.y * {across}u);"""


class Features(NamedTuple):
    """What an adapter may lack. A shader gives the same results without."""

    subgroups: bool
    f16: bool
    rounds_to_f16: bool  # whether `pack2x16float` does so as IEEE 754 has it
    stores_in_vectors: bool  # whether a store to a part of a vector leaves the rest alone


class Program(NamedTuple):
    """Its arguments are the numbers, and then each operand's offset in its own elements."""

    code: str
    operands: Sequence[Operand]
    written: Sequence[Operand]
    in_quads: Collection[Operand]  # those of which it moves four words at once
    numbers: Sequence[int]
    groups: int
    loop_turns: int  # at most, in all the loops of one invocation

    def source(self, bindings: Sequence[int], offsets: Sequence[int], features: Features) -> str:
        """`bindings` and `offsets` have each operand's."""
        count = len(self.numbers) + len(self.operands)
        lines = [f"@group(0) @binding(0) var<uniform> numbers: array<vec4<i32>, {ceil_div(count, 4)}>;"]
        whole = {
            x
            for x, offset in zip(self.operands, offsets, strict=True)
            if x in self.in_quads and offset % 4 == 0
        }
        for binding in sorted(set(bindings)):
            sharing = [each for each, own in zip(self.operands, bindings, strict=True) if own == binding]
            sizes = [TYPES[each.type].size for each in sharing if each in self.written]
            if min(sizes, default=4) < 4 or (sizes and not features.stores_in_vectors):
                whole -= set(sharing)
            lines += _buffer(binding, bool(sizes), min(sizes, default=4) < 4, not whole.isdisjoint(sharing))
        for k, (operand, binding) in enumerate(zip(self.operands, bindings, strict=True)):
            offset = f"{offsets[k]}i" if operand.slot == CONSTANT else _number(len(self.numbers) + k)
            lines += _accessors(k, operand.type, binding, offset, operand in self.written)
            if operand in self.in_quads:
                lines += _quads(k, binding if operand in whole else None, offset, operand in self.written)
        sums = text_of("subgroup_sums.wgsl" if features.subgroups else "sums.wgsl") * (
            "group_sum(" in self.code
        )
        from_f16 = text_of("native_from_f16.wgsl" if features.f16 else "from_f16.wgsl")
        to_f16 = text_of("native_to_f16.wgsl" if features.rounds_to_f16 else "to_f16.wgsl")
        return "\n".join([text_of("prelude.wgsl"), from_f16, to_f16, *lines, sums, self.code])


def _number(position: int) -> str:
    return f"numbers[{position // 4}][{position % 4}]"


def _buffer(number: int, is_written: bool, has_narrow_stores: bool, in_quads: bool) -> list[str]:
    """A small type shares its word with a neighbour, which another invocation may be writing."""
    name = f"buffer{number}"
    word = "atomic<i32>" if has_narrow_stores else "vec4<i32>" if in_quads else "i32"
    place = f"{name}[at >> 2u][at & 3]" if in_quads else f"{name}[at]"
    kind = f"<storage{', read_write' * is_written}> {name}: array<{word}>"
    read, write = (
        (f"atomicLoad(&{name}[at])", f"atomicStore(&{name}[at], bits)")
        if has_narrow_stores
        else (place, f"{place} = bits")
    )
    lines = [
        f"@group(0) @binding({number + 1}) var{kind};",
        f"fn word{number}(at: i32) -> i32 {{ return {read}; }}",
    ]
    if is_written:
        lines.append(f"fn set_word{number}(at: i32, bits: i32) {{ {write}; }}")
    if has_narrow_stores:
        change = f"atomicAnd(&{name}[at], ~mask); atomicOr(&{name}[at], bits & mask);"
        lines.append(f"fn set_part{number}(at: i32, bits: i32, mask: i32) {{ {change} }}")
    return lines


def _accessors(k: int, type: str, binding: int, offset: str, is_written: bool) -> list[str]:
    width = 8 * TYPES[type].size
    bits = _ENCODED.get(type, "{}").format("x")
    if width == 64:
        read = f"narrowed(word{binding}(2 * at), word{binding}(2 * at + 1))"
        write = f"set_word{binding}(2 * at, x); set_word{binding}(2 * at + 1, x >> 31u)"
    elif width == 32:
        read, write = f"word{binding}(at)", f"set_word{binding}(at, {bits})"
    else:
        word, shift = f"at >> {(32 // width).bit_length() - 1}u", f"(u32(at & {32 // width - 1}) * {width}u)"
        read = f"((word{binding}({word}) << ({32 - width}u - {shift})) >> {32 - width}u)"
        write = f"set_part{binding}({word}, {bits} << {shift}, {2**width - 1}i << {shift})"
    read = _DECODED.get(type, "{}").format(read)
    value, start = "f32" if type in _DECODED else "i32", f"let at = i + {offset};"
    lines = [
        f"fn load{k}_after(i: i32, more: i32) -> {value} {{ let at = i + {offset} + more; return {read}; }}",
        f"fn load{k}(i: i32) -> {value} {{ return load{k}_after(i, 0); }}",
        f"fn load{k}_if(i: i32, when: bool) -> {value} {{ if when {{ return load{k}(i); }} return 0; }}",
    ]
    if is_written:
        lines.append(f"fn store{k}(i: i32, x: {value}) {{ {start} {write}; }}")
    if is_written and width < 32:
        count = 32 // width
        parts = (f"(({bits.replace('x', f'x[{n}]')} & {2**width - 1}) << {n * width}u)" for n in range(count))
        whole = f"set_word{binding}({word}, {' | '.join(parts)})"
        lines.append(f"fn gap_to_word{k}(i: i32) -> i32 {{ {start} return -at & {count - 1}; }}")
        lines.append(f"fn store_word{k}(i: i32, x: vec{count}<{value}>) {{ {start} {whole}; }}")
    return lines


def _quads(k: int, binding: int | None, offset: str, is_written: bool) -> list[str]:
    """With no `binding` of whole quads, they go a word at a time."""
    read = f"buffer{binding}[i + ({offset} >> 2u)]"
    write = f"{read} = x;"
    if binding is None:
        read = f"vec4({', '.join(f'load{k}_after(4 * i, {n})' for n in range(4))})"
        write = " ".join(f"store{k}(4 * i + {n}, x[{n}]);" for n in range(4))
    setter = f"fn set_quad{k}(i: i32, x: vec4<i32>) {{ {write} }}"
    return [f"fn quad{k}(i: i32) -> vec4<i32> {{ return {read}; }}", *[setter] * is_written]


@cache
def text_of(file: str) -> str:
    return files(__package__).joinpath(file).read_text("utf-8")


class WgslPrinter(Printer):
    FORMS = OPERATORS | {
        "floordiv": "{0} / {1}",
        "shl": "{0} << u32({1})",
        "shr": "{0} >> u32({1})",
        "shr32": "{0} >> u32({1})",
        "where": "select({2}, {1}, {0})",
        "largest": "larger({0}, {1})",
        "fma": "fma({0}, {1}, {2})",
        "to_float": "f32({0})",
        "to_int": "i32({0})",
        "quotient": "quotient({0}, {1})",
        "to_bits": "bits_of({0})",
        "from_bits": "float_of({0})",
        "funnel": "funnel({0}, {1}, u32({2}))",
        "dot_bytes": "dot4I8Packed(bitcast<u32>({0}), bitcast<u32>({1}))",
        "low_i8": "extractBits({0}, 0u, 8u)",
        "low_i16": "({0} << 16u) >> 16u",
        "low_f16": "from_f16({0})",
        "to_f16": "to_f16({0})",
        "two_i16": "({0} & 0xFFFF) | ({1} << 16u)",
        "two_f16": "two_f16({0}, {1})",
        "two_bf16": "two_bf16({0}, {1})",
        **{name: name + "_of({0})" for name in PRIMITIVES},
    }

    def __init__(self, task: Map) -> None:
        super().__init__(task)
        self.numbers[:0] = 0, 1  # for `rounded`, and to run at all
        self.loop_turns = 0
        self._repeats = 1  # of the line that is being printed
        self._longest = max((each.size * 32 for each in task.operands), default=0)
        self._written: list[Operand] = []
        self._in_quads: set[Operand] = set()
        self.declarations: list[str] = []  # before the entry

    def program(self, items: int, groups: int) -> Program:
        entry = _ENTRY.format(items=items, across=GROUPS_ACROSS)
        code = sys.intern("\n".join([*self.declarations, entry, *self.lines, "}"]))  # many sizes share it
        return Program(
            code, self.operands, self._written, self._in_quads, self.numbers, groups, self.loop_turns
        )

    def number(self, value: int) -> str:
        self.numbers.append(value)
        return _number(len(self.numbers) - 1)

    def constant(self, expr: Expr) -> str:
        """Named, since WGSL refuses arithmetic on constants that would overflow."""
        if expr.kind == "bool":
            return "true" if expr.detail else "false"
        if expr.kind == "int":
            text = f"i32({(expr.detail + 2**31) % 2**32 - 2**31})"
        elif math.isfinite(expr.detail) and abs(expr.detail) > 1e-37:
            text = f"{float(expr.detail).hex()}f"
        else:
            text = f"float_of({np.float32(expr.detail).view(np.int32)})"
        self.line(f"let {(name := self.fresh())} = {text};")
        return name

    def operation(self, expr: Expr, names: Sequence[str]) -> str:
        if expr.op == "low_i8" and (shifted := expr.args[0]).op == "shr" and shifted.args[1].op == "const":
            word, first = shifted.args  # a GPU may convert any byte of a word in one step
            return f"extractBits({self.emit(word)}, {first.detail}u, 8u)"
        if (expr.op, expr.detail) == ("mul", "tiny"):
            return f"times_tiny({', '.join(names)})"
        if self.may_reorder:
            return super().operation(expr, names)
        last = expr.args[-1]
        if last.kind == "float" and expr.op in _FLOAT_TESTS:
            return f"{_FLOAT_TESTS[expr.op]}({', '.join(names)})"
        if (expr.op, last.op, last.kind, last.detail) == ("mul", "const", "float", -1):
            return f"negated({names[0]})"
        if (expr.op, last.op, last.kind, last.detail) == ("add", "const", "float", 0):
            return f"plus_zero({names[0]})"
        if (expr.op, expr.detail) == ("fma", "cancels"):
            return f"cancelling_fma({', '.join(names)})"
        if _takes_a_float_apart(expr):  # which keeps it from being fused, as `rounded` would
            (value,) = expr.args[0].args
            unrounded = self.operation(value, [*map(self.emit, value.args)]).removeprefix("rounded")
            names = [f"bits_of({unrounded})", names[1]]
        text = super().operation(expr, names)
        return f"rounded({text})" if _rounds(expr) else text

    def declare(self, name: str, text: str, expr: Expr) -> None:
        self.line(f"var {name}: {TYPE_NAMES[expr.kind]} = {text};")

    def assign(self, name: str, text: str) -> None:
        self.line(f"{name} = {text};")

    def spread(self, value: str, expr: Expr) -> str:
        return value

    def only_if(self, condition: str) -> AbstractContextManager[None]:
        return self.block(f"if ({condition}) {{", "}")

    @contextmanager
    def loop(self, head: str, turns: int) -> Iterator[None]:
        outer = self._repeats
        self._repeats *= turns + 1
        self.loop_turns += self._repeats
        with self.block(f"for ({head}) {{", "}"):
            yield
        self._repeats = outer

    def trips(self, count: Expr) -> str:
        self._trips = _at_most(count, self._longest)
        return self.emit(count)

    def counted_loop(self, counter: str, count: str) -> AbstractContextManager[None]:
        return self.loop(f"var {counter} = 0; {counter} < {count}; {counter}++", self._trips)

    def load(self, expr: Expr, address: str, when: str | None = None) -> str:
        k, place = self.position(expr.detail.operand), expr.args[0]
        if when:
            return f"load{k}_if({address}, {when})"
        if place.op == "in_quad":
            self._in_quads.add(self.operands[k])
            if (text := f"quad{k}({self.emit(place.args[0])})") not in self._names:
                self._names[text] = self.fresh()
                self.line(f"let {self._names[text]} = {text};")
            return f"{self._names[text]}[{place.args[1].detail}]"
        if place.op == "add" and place.args[1].op == "const":  # neighbours then share their start
            return f"load{k}_after({self.emit(place.args[0])}, {place.args[1].detail})"
        return f"load{k}({address})"

    def store(self, expr: Expr, address: str, value: str, when: str | None = None) -> None:
        self._written.append(self.operands[k := self.position(expr.detail.operand)])
        text = f"store{k}({address}, {value});"
        self.line(f"if ({when}) {{ {text} }}" if when else text)

    def columns(self, body: Callable[[], None]) -> None:
        raise NotImplementedError("only a Map's template has columns")

    def over_row(self, expr: Expr) -> str:
        raise NotImplementedError("only a Map's template has rows")


def _rounds(expr: Expr) -> bool:
    return expr.kind == "float" and expr.op in ("add", "sub", "mul")


def _takes_a_float_apart(expr: Expr) -> bool:
    """Whether it masks, sets or shifts some bits of a result of arithmetic."""
    bits, number = expr.args[0], expr.args[-1]
    changes_bits = expr.op in ("and", "or", "shr") and number.op == "const" and number.detail > 0
    return changes_bits and bits.op == "to_bits" and _rounds(bits.args[0])


def _at_most(count: Expr, unknown: int) -> int:
    """A count that is worked out is taken to stay within the largest number that goes into it."""
    if count.op in ("arg", "stride", "const"):
        return int(count.detail)
    if count.op == "where":
        condition, *choices = count.args
        is_minimum = condition.op == "lt" and choices[0] is condition.args[0]
        return (min if is_minimum else max)(_at_most(each, unknown) for each in choices)
    return max((_at_most(each, unknown) for each in count.args), default=0) if count.op != "load" else unknown
