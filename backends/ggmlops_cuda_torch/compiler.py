"""Triton kernels, compiled for a GPU or run by Triton's interpreter. Triton keeps its own disk cache."""

import linecache
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
import torch
import triton

from ggmlops.backend import Call
from ggmlops.cache import fingerprint
from ggmlops.kernels.tasks import Operand
from ggmlops.types import TYPES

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


def jit(function: _Function) -> _Function:
    return cast(_Function, triton.jit(function))


def jit_source(source: str, names: Mapping[str, Any], integers: Sequence[str]) -> Any:
    """The function `kernel` in our own generated text. The values of `integers` cause no compile."""
    file = f"<ggmlops {fingerprint(source)}>"
    linecache.cache[file] = (
        len(source),
        None,
        source.splitlines(keepends=True),
        file,
    )  # Triton reads it back
    scope = {**names, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["kernel"], do_not_specialize=list(integers))


def typed(operand: Operand, call: Call) -> torch.Tensor:
    """An operand's memory as a flat tensor."""
    buffer, offset = operand.region(call)
    raw: torch.Tensor = buffer[offset : offset + operand.size * TYPES[operand.type].size]
    return raw.view(DTYPES[operand.type])


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[int, ...]
    args: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self) -> None:
        if self.args[0].is_cuda:
            self.kernel[self.grid](*self.args, **self.options)
            return
        with _interpreting():
            _interpreted(self.kernel.fn)[self.grid](*self.args, **self.options)


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Send calls of jitted helpers to the interpreter too.

    TRITON_INTERPRET would do that, but only for a whole process and only if set before Triton's import.
    """
    jitted = triton.runtime.JITFunction
    with _interpreter_lock, np.errstate(all="ignore"):
        original = jitted.__call__
        jitted.__call__ = lambda self, *args, **named: _interpreted(self.fn).rewrite()(*args, **named)
        try:
            yield
        finally:
            jitted.__call__ = original
