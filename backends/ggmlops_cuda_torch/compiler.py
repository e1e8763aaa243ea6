"""Triton kernels, compiled for a GPU or run by Triton's interpreter. Triton keeps its own disk cache."""

import linecache
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
import torch
import triton
import triton.language as tl

from ggmlops.core.host import usable_cores
from ggmlops.core.types import TYPES
from ggmlops.runtime.backend import Call, Replay
from ggmlops.runtime.cache import fingerprint
from ggmlops.runtime.task import Operand

from .hardware import gpu_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}
_interpreter_lock = threading.RLock()
_compiled: set[tuple[Any, ...]] = set()  # kernels, each with its options


def jit(function: _Function) -> _Function:
    return cast(_Function, triton.jit(function))


def jit_source(source: str, names: Mapping[str, Any], integers: Sequence[str]) -> Any:
    """The function `kernel` in our own generated text. The values of `integers` cause no compile."""
    file = f"<ggmlops {fingerprint(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads it back
    scope = {**names, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["kernel"], do_not_specialize=list(integers))


def typed(operand: Operand, call: Call) -> torch.Tensor:
    """An operand's memory as a flat tensor."""
    buffer, offset = operand.region(call)
    raw: torch.Tensor = buffer[offset : offset + operand.size * TYPES[operand.type].size]
    return raw.view(DTYPES[operand.type])


def index_type(operands: Sequence[Operand]) -> Any:
    """Wide enough for every offset, with a margin for the lanes that a tile holds beyond the edge."""
    return tl.int64 if max(operand.size for operand in operands) > 2**30 else tl.int32


def dot_options(precision: str, memory: torch.Tensor) -> dict[str, Any]:
    """The type of `tl.dot`'s operands, and its method for f32.

    Three bf16 pieces hold all 24 bits of an f32, so tensor cores serve with no loss of precision. "tf32" has
    the precision of f16 and the range of f32, and so has "bf16x3", with two pieces.
    """
    if not ((gpu := gpu_of(memory.device)) and gpu.has_tensor_cores):  # or cannot multiply bf16
        return {"OPERAND": tl.float16 if precision == "f16" else tl.float32, "METHOD": "ieee"}
    operand = {"f16": tl.float16, "bf16": tl.bfloat16}.get(precision, tl.float32)
    method = {"f32": "bf16x6", "f16": "ieee", "bf16": "ieee"}.get(precision, precision)
    return {"OPERAND": operand, "METHOD": method}


@dataclass(frozen=True)
class InTurn:
    launches: Sequence[Replay]

    def __call__(self) -> None:
        for launch in self.launches:
            launch()


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[int, ...]
    args: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    flushes: bool = False  # whether library functions may take and give 0 for a subnormal
    registers: int | None = None  # that a thread may use

    def __call__(self) -> None:
        options = self._all_options()
        if gpu_of(self.args[0].device):
            self._launch(options, options.pop("num_stages"))
            return
        with _interpreting():
            _interpreted(self.kernel.fn)[self.grid](*self.args, **options)

    def compile(self) -> None:
        """Any error comes again with the launch."""
        with suppress(Exception), torch.cuda.device(self.args[0].device):
            compiled = self.kernel.warmup(*self.args, grid=self.grid, **self._all_options())
            compiled[self.grid]  # which builds its launcher in C

    def _all_options(self) -> dict[str, Any]:
        options = {"enable_fp_fusion": False, **self.options}  # formulas say `fma`
        gpu = gpu_of(self.args[0].device)
        if "OVERLAPS" in self.kernel.arg_names:  # it calls `wait_for_turn`
            options["OVERLAPS"] = options["launch_pdl"] = bool(gpu and gpu.can_overlap)
        if gpu:
            # By default NVIDIA's sine and floor take a subnormal for zero.
            options["enable_reflect_ftz"] = self.flushes
            options["maxnreg"] = self.registers
            options.setdefault("num_stages", 3)
        return options

    def _launch(self, options: Mapping[str, Any], stages: int) -> None:
        try:
            self.kernel[self.grid](*self.args, **options, num_stages=stages)
        except triton.OutOfResources:  # a GPU with less shared memory gets a shorter pipeline
            if stages == 1:
                raise
            self._launch(options, stages - 1)


def compile_together(launches: Iterable[Replay]) -> None:
    """The first launch of each new kernel would compile it alone."""
    new = {(each.kernel, *each.options.items()): each for each in _of_triton(launches)}
    wanted = [each for key, each in new.items() if key not in _compiled]
    _compiled.update(new)
    if len(wanted) > 1:
        with ThreadPoolExecutor(usable_cores(), "triton") as threads:
            threads.map(KernelLaunch.compile, wanted)


def _of_triton(launches: Iterable[Replay]) -> Iterator[KernelLaunch]:
    for launch in launches:
        if isinstance(launch, InTurn):
            yield from _of_triton(launch.launches)
        elif isinstance(launch, KernelLaunch):
            yield launch


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter's own gives a comparison of scalars the type of its operands, which is no mask."""
    is_bool = scalar.data.dtype == np.bool_
    return type(scalar)(
        np.full(block.shape, scalar.data.flat[0]), tl.int1 if is_bool else scalar.dtype.scalar
    )


def _reduce(usual: Callable[..., Any], self: Any, given: Any) -> Any:
    """The interpreter's own takes the XOR of `tl.sort` one element at a time."""
    if self.combine_fn is not tl.standard._xor_combine:
        return usual(self, given)
    found = np.bitwise_xor.reduce(given[0].handle.data, self.axis, keepdims=self.keep_dims)
    return self.to_tensor(found, given[0].dtype)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Send calls of jitted helpers to the interpreter too.

    TRITON_INTERPRET would do that, but only for a whole process and only if set before Triton's import.
    """
    from triton.runtime.interpreter import ReduceOps, _patch_lang, interpreter_builder

    jitted = triton.runtime.JITFunction
    with _interpreter_lock, np.errstate(all="ignore"):
        original = jitted.__call__
        jitted.__call__ = lambda self, *args, **named: _interpreted(self.fn).rewrite()(*args, **named)
        patches = _patch_lang(tl.zeros.fn)  # Triton's own helpers reach the language by another name
        patches.set_attr(interpreter_builder, "create_splat", _splat)
        patches.set_attr(
            ReduceOps, "generic_reduce", lambda *given, usual=ReduceOps.generic_reduce: _reduce(usual, *given)
        )
        try:
            yield
        finally:
            patches.restore()
            jitted.__call__ = original
