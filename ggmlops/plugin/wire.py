"""What plugin.c sends: requests in a window of shared memory, and ggml's tensors as they are."""

import struct
from enum import IntEnum

import numpy as np

WORD = struct.Struct("=q")  # on the socket: the bytes of requests one way, and the answer the other
REQUEST = struct.Struct("=5Q")  # the kind, the bytes that follow, and three numbers
FAILED = -1
UNKNOWN_GRAPH = 2
DESCRIPTION_BYTES = 256
REQUESTS_BYTES = 2**30  # at the start of the window; the rest is for host buffers


class Kind(IntEnum):
    HELLO = 0
    MEMORY = 1
    ALLOCATE = 2
    FREE = 3
    WRITE = 4
    FILL = 5
    READ = 6
    SUPPORTS = 7
    REPLAY = 8
    COMPUTE = 9
    WAIT = 10
    ALLOCATE_HOST = 11
    FREE_HOST = 12


class Usage(IntEnum):
    """Of a tensor's buffer: ggml's, and two of the plug-in's own."""

    PROBE = -2
    NO_BUFFER = -1
    ANY = 0
    WEIGHTS = 1
    COMPUTE = 2


IS_OUTPUT = 2  # among a tensor's flags
IS_COMPUTED = 16

# Each node, and after it its sources and the tensors that those are views of.
RECORD = np.dtype(
    [
        ("address", "u8"),
        ("uses", "i4"),
        ("usage", "i2"),
        ("is_node", "i2"),
        ("type", "i4"),
        ("buffer", "u8"),
        ("ne", "i8", 4),
        ("nb", "i8", 4),
        ("op", "i4"),
        ("op_params", "i4", 16),
        ("flags", "i4"),
        ("src", "u8", 10),
        ("view_src", "u8"),
        ("view_offs", "i8"),
        ("data", "i8"),
        ("name", "S64"),
        ("rest", "V16"),
    ],
    align=True,
)
