"""ggml's op set as a Python library. Of its modules only `ggmlops.extend` is public."""

import typing as _typing

from .checking.diff import diff as diff
from .checking.diff_report import Diff as Diff
from .core.descriptors import registry as registry
from .core.errors import DeviceError as DeviceError
from .core.errors import FallbackWarning as FallbackWarning
from .core.errors import GgufError as GgufError
from .core.errors import GraphError as GraphError
from .core.errors import UnsupportedOpError as UnsupportedOpError
from .core.graph import Graph as Graph
from .core.tensor import Tensor as Tensor
from .interop.gguf_files import GgufFile as GgufFile
from .interop.gguf_files import load_gguf as load_gguf
from .interop.gguf_writing import save_gguf as save_gguf
from .interop.graph_files import load_graph as load_graph
from .interop.graph_files import save_graph as save_graph
from .interop.pytorch import from_torch as from_torch
from .ops import *
from .ops.leaves import dup_tensor as dup_tensor
from .ops.leaves import new_tensor as new_tensor
from .ops.leaves import new_tensor_1d as new_tensor_1d
from .ops.leaves import new_tensor_2d as new_tensor_2d
from .ops.leaves import new_tensor_3d as new_tensor_3d
from .ops.leaves import new_tensor_4d as new_tensor_4d
from .ops.leaves import set_name as set_name
from .ops.leaves import tensor as tensor
from .ops.leaves import tensor_from_bytes as tensor_from_bytes
from .planning.plan import Plan as Plan
from .planning.plan import compute as compute
from .planning.plan import plan as plan
from .runtime.backend import Verdict as Verdict
from .runtime.discovery import devices as devices
from .runtime.discovery import register_backend as register_backend
from .runtime.discovery import supports_op as supports_op
from .training.gradients import grad as grad
from .training.optimisers import Optimiser as Optimiser
from .training.optimisers import adamw as adamw
from .training.optimisers import sgd as sgd

if not _typing.TYPE_CHECKING:  # a type checker reads the imports above
    __all__ = sorted(
        name for name, value in globals().items() if name[0] != "_" and type(value) is not type(_typing)
    )
