"""Checkpoints as transformers saves them, for both models' examples."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_CHECKPOINT_FILE = re.compile(r"[^/]+\.(json|safetensors)")


class BadModel(Exception):
    """A model that cannot be fetched, read or run."""


def fetched(name: str, files: Sequence[str] = ()) -> Path:
    """The folder of a model from the hub, with these files, or else its settings and weights."""
    from huggingface_hub import hf_hub_download, list_repo_files

    try:  # file by file, since mirrors of the hub may not list a snapshot by its commit
        files = files or [each for each in list_repo_files(name) if _CHECKPOINT_FILE.fullmatch(each)]
        for file in files:
            hf_hub_download(name, file)
        return Path(hf_hub_download(name, "config.json")).parent
    except Exception as error:  # the hub's client has errors of many kinds for the network and the disk
        cause = str(error).strip().partition("\n")[0]
        raise BadModel(f"cannot download {name} ({cause}); give a folder that holds the model") from error


def mapped_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only views of a safetensors file, which the CPU computes from. The format's library would copy."""
    file = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    if start > file.size:
        raise ValueError("it is not a safetensors file, or it is cut short")
    arrays = {}
    for name, entry in json.loads(file[8:start].tobytes()).items():
        if name != "__metadata__" and entry["dtype"] in DTYPES:
            begin, end = entry["data_offsets"]
            if start + end > file.size:
                raise ValueError(f"it is cut short, in {name}")
            flat = np.frombuffer(file, DTYPES[entry["dtype"]], math.prod(entry["shape"]), start + begin)
            arrays[name] = flat.reshape(entry["shape"])
    return arrays
