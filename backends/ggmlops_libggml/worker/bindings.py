"""ggml's C interface, and the proof that a library has the layout that we assume."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE = {"darwin": "libggml.dylib", "win32": "ggml.dll"}.get(sys.platform, "libggml.so")
_F32 = 0
_OBJECT_HEADER = 32  # what ggml_tensor_overhead() counts beside the tensor


class Failure(Exception):
    """An error that leaves the worker fit to go on."""


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    )


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P, _SIZE = c_void_p, c_size_t
# Each function without its prefix `ggml_`: the result, then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "init": (_P, _InitParams),
    "free": (None, _P),
    "tensor_overhead": (_SIZE,),
    "graph_overhead_custom": (_SIZE, _SIZE, c_bool),
    "new_tensor_4d": (_P, _P, c_int, *[c_int64] * 4),
    "view_1d": (_P, _P, _P, c_int64, _SIZE),
    "set_name": (_P, _P, c_char_p),
    "nbytes": (_SIZE, _P),
    "type_name": (c_char_p, c_int),
    "type_size": (_SIZE, c_int),
    "blck_size": (c_int64, c_int),
    "new_graph_custom": (_P, _P, _SIZE, c_bool),
    "build_forward_expand": (None, _P, _P),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_reg_by_name": (_P, c_char_p),
    "backend_reg_dev_get": (_P, _P, _SIZE),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_count": (_SIZE,),
    "backend_dev_get": (_P, _SIZE),
    "backend_dev_by_name": (_P, c_char_p),
    "backend_dev_name": (c_char_p, _P),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_type": (c_int, _P),
    "backend_dev_memory": (None, _P, POINTER(_SIZE), POINTER(_SIZE)),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_alloc_buffer": (_P, _P, _SIZE),
    "backend_buffer_free": (None, _P),
    "backend_buffer_get_base": (_P, _P),
    "backend_buffer_get_alloc_size": (_SIZE, _P, _P),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_view_init": (c_int, _P),
    "backend_tensor_set": (None, _P, _P, _SIZE, _SIZE),
    "backend_tensor_get": (None, _P, _P, _SIZE, _SIZE),
    "backend_tensor_copy": (None, _P, _P),
    "backend_graph_compute": (c_int, _P, _P),
    "backend_synchronize": (None, _P),
}


class Ggml:
    """The library's functions, without their prefix."""

    def __init__(self, folder: str) -> None:
        self._libraries = _load(folder)
        for name, (result, *arguments) in _FUNCTIONS.items():
            if (function := self.symbol(f"ggml_{name}")) is None:
                raise Failure(f"its layout is unknown: it has no ggml_{name}; ggml 0.12 to 1.0 are known")
            function.restype = result
            function.argtypes = arguments
            setattr(self, name, function)
        if not self._has_our_layout():
            raise Failure("its layout is unknown: struct ggml_tensor is not that of ggml 0.12 to 1.0")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def symbol(self, name: str) -> Any:
        """A function by its whole name, or None. Windows looks in no library but the one that is asked."""
        return next((library[name] for library in self._libraries if hasattr(library, name)), None)

    def context(self, tensors: int, extra: int = 0) -> int:
        return int(self.init(_InitParams(tensors * self.tensor_overhead() + extra, None, True)))

    def _has_our_layout(self) -> bool:
        if self.tensor_overhead() != ctypes.sizeof(Tensor) + _OBJECT_HEADER:
            return False
        context = self.context(2)
        root = self.new_tensor_4d(context, _F32, 2, 3, 5, 7)
        view = Tensor.from_address(self.set_name(self.view_1d(context, root, 11, 52), b"probe"))
        seen = (view.ne[0], view.nb[1], view.op_params[0], view.src[0], view.view_src, view.view_offs)
        fits = bool(seen == (11, 44, 52, root, root, 52) and view.name == b"probe")
        self.free(context)
        return fits

    def names(self) -> dict[str, list[str]]:
        """The names of the ops and of each group's sub-ops, by number.

        ggml exports no counts and checks no bounds, so a table ends at the first entry that is no name in
        the library's own memory, or that starts another table.
        """
        symbols = {"": "ggml_op_name", "UNARY": "ggml_unary_op_name", "GLU": "ggml_glu_op_name"}
        functions = {group: self.symbol(name) for group, name in symbols.items()}
        tables: dict[str, list[str]] = {}
        for function in filter(None, functions.values()):
            function.restype = c_void_p
        starts = {function(0) for function in functions.values() if function}
        for group, function in functions.items():
            names = tables[group] = []
            while function and (address := function(len(names))) and _is_in_a_library(address):
                name = ctypes.string_at(address).decode("latin-1")
                if (names and address in starts) or not (name.isidentifier() and name.isupper()):
                    break
                names.append(name)
        return tables


def _is_in_a_library(address: int) -> bool:
    answer = (c_void_p * 4)()
    if sys.platform == "win32":
        flags = 0x6  # GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS and _UNCHANGED_REFCOUNT
        return bool(ctypes.windll.kernel32.GetModuleHandleExW(flags, c_void_p(address), answer))
    return bool(ctypes.CDLL(None).dladdr(c_void_p(address), answer))


def _load(folder: str) -> list[ctypes.CDLL]:
    stem, suffix = os.path.splitext(FILE)
    loaded = []
    # A build that was copied still points at the folder that it was built in, so its parts go in first.
    parts = [name for name in os.listdir(folder) if name.startswith(f"{stem}-") and name.endswith(suffix)]
    for name in sorted(parts, key=lambda name: not name.startswith(f"{stem}-base")):
        try:
            if name.count("-") == 1:  # the others are variants of the CPU backend, which ggml chooses among
                loaded.append(ctypes.CDLL(os.path.join(folder, name)))
        except OSError:
            continue  # if libggml needs it, the next line says so
    try:
        return [ctypes.CDLL(os.path.join(folder, FILE)), *loaded]
    except OSError as error:
        raise Failure(str(error)) from None
