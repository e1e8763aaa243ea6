"""From Python functions to native code that is cached on disk.

Numba compiles each kernel to LLVM IR. The object code is kept in our own cache, because Numba's needs a
source file, misses edits to helpers, and can mix up entries when two processes write at once.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite.binding as llvm
import numba
from numba import types

from ggmlops.core.errors import DeviceError
from ggmlops.core.host import arm_features, at_fork
from ggmlops.core.parallel import on_a_large_stack
from ggmlops.runtime.cache import cached, fingerprint
from ggmlops.runtime.task import Operand

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Every native function is `void f(int64 *args, int64 begin, int64 end, int64 room)`: it does that range of
# items. A launch has ROOM_BYTES at `room` to itself, since its caller's stack may be small.
_SIGNATURE = types.void(types.CPointer(types.int64), *[types.int64] * 3)
ROOM_BYTES = 2**22
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_lock = threading.RLock()
_addresses: dict[tuple[object, ...], int] = {}
# A child forked in the middle of a compile would find LLVM's locks taken.
at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()
CPU_NAME = numba.config.CPU_NAME or llvm.get_host_cpu_name()
_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = ",".join(f"+{name}" for name in arm_features()) or llvm.get_host_cpu_features().flatten()


Argument = int | Operand  # an operand stands for its address, until the launch is bound


class Launch(NamedTuple):
    """A native function, its arguments, and how much there is to share between threads."""

    function: int
    args: Sequence[Argument]
    items: int
    work: int  # in simple operations on one element


def has(feature: str) -> bool:
    """Whether kernels may use a CPU feature, by LLVM's name for it."""
    return f"+{feature}" in _FEATURES.split(",")


def inline(function: _Function) -> _Function:
    """Make a helper callable from kernels."""
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return cast(_Function, jit(function))


def native(factory: Callable[..., Callable[..., None]], *variant: object) -> int:
    """The address of the compiled `factory(*variant)`. The variant's repr is part of the cache key."""
    key = (factory.__module__, factory.__qualname__, *variant)
    with _lock:
        if key not in _addresses:
            name = "kernel_" + fingerprint(_environment(), key)
            code = cached(
                "cpu-numba", name, lambda: on_a_large_stack(lambda: _compile(factory(*variant), name))
            )
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[key] = _engine().get_function_address(name)
        return _addresses[key]


def _compile(function: Callable[..., None], name: str) -> bytes:
    with numba.core.compiler_lock.global_compiler_lock:  # LLVM's context is shared with Numba
        return bytes(machine().emit_object(optimised(function, name)))


def optimised(function: Callable[..., None], name: str) -> Any:
    """An LLVM module that exports the function alone, by that name."""
    try:
        compiled = numba.cfunc(_SIGNATURE, **_OPTIONS)(function)
    except numba.core.errors.NumbaError as error:
        raise DeviceError(f"cpu-numba failed to compile {function.__qualname__}: {error}") from error
    module = llvm.parse_assembly(compiled.inspect_llvm())
    entry = module.get_function(compiled.native_name)
    entry.name = name
    for value in (*module.functions, *module.global_variables):
        if value.name != name and not value.is_declaration:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()  # shows that the wrapper's path for exceptions is dead
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options()))
    # A process that loads this from the cache has not set up Numba's runtime.
    calls = [each.name for each in module.functions if each.is_declaration]
    assert not any(call.startswith(("numba", "Py", "NRT")) for call in calls), f"a kernel can raise: {calls}"
    return module


def machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(CPU_NAME, _FEATURES, opt=3, jit=True)


@cache
def _engine() -> Any:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    # Never freed: helper threads may still be inside its code when Python exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


@cache
def _environment() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    return fingerprint(sources, numba.__version__, llvm.llvm_version_info, CPU_NAME, _FEATURES, sys.platform)
