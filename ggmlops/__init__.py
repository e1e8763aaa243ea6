"""ggml's op set as a Python library. Of its modules only `ggmlops.extend` is public."""

import typing as _typing

from .backend import Verdict as Verdict
from .checking.diff import diff as diff
from .checking.diff_report import Diff as Diff
from .descriptors import registry as registry
from .discovery import devices as devices
from .discovery import register_backend as register_backend
from .discovery import supports_op as supports_op
from .errors import DeviceError as DeviceError
from .errors import FallbackWarning as FallbackWarning
from .errors import GgufError as GgufError
from .errors import GraphError as GraphError
from .errors import UnsupportedOpError as UnsupportedOpError
from .gguf_files import GgufFile as GgufFile
from .gguf_files import load_gguf as load_gguf
from .graph import Tensor as Tensor
from .leaves import dup_tensor as dup_tensor
from .leaves import new_tensor as new_tensor
from .leaves import new_tensor_1d as new_tensor_1d
from .leaves import new_tensor_2d as new_tensor_2d
from .leaves import new_tensor_3d as new_tensor_3d
from .leaves import new_tensor_4d as new_tensor_4d
from .leaves import set_name as set_name
from .leaves import tensor as tensor
from .leaves import tensor_from_bytes as tensor_from_bytes
from .ops import *
from .planning.plan import Plan as Plan
from .planning.plan import compute as compute
from .planning.plan import plan as plan

if not _typing.TYPE_CHECKING:  # a type checker reads the imports above
    __all__ = sorted(
        name for name, value in globals().items() if name[0] != "_" and type(value) is not type(_typing)
    )
