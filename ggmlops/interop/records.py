"""A node as plain data, with names in place of ggml's numbers; and back."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.descriptors import registry, require
from ..core.errors import GraphError
from ..core.layout import Layout
from ..core.params import decode
from ..core.tensor import Tensor
from ..core.types import TYPES
from ..ops.leaves import new_tensor
from ..ops.view import VIEW, strided
from ..runtime.store import Store

Record = dict[str, Any]


def check_form(record: Any) -> None:
    def field(holder: Mapping[str, Any], key: str, kind: Any, what: str, needed: bool = False) -> None:
        value = holder.get(key)
        fits = isinstance(value, kind) or (value is None and not needed)
        if not fits or (what == "a list of integers" and any(type(each) is not int for each in value or ())):
            raise ValueError(f'"{key}" must be {what}, got {json.dumps(value):.40}')

    if not isinstance(record, dict):
        raise ValueError("a case must be a JSON object")
    field(record, "op", str, "an op's name", needed=True)
    field(record, "op_params", list, "a list of integers")
    field(record, "src", list, "a list")
    field(record, "name", str, "text")
    field(record, "max_nmse", int | float, "a number")
    for tensor in (record, *(source for source in record.get("src") or () if source is not None)):
        if not isinstance(tensor, dict):
            raise ValueError('each entry of "src" must be an object or null')
        field(tensor, "type", str, "a type's name", needed=True)
        field(tensor, "ne", list, "a list of integers", needed=True)
        field(tensor, "nb", list, "a list of integers")
        field(tensor, "offset", int, "a number of bytes")
        field(tensor, "data", str, "base64 text")


def layout_of(record: Record) -> Layout:
    return Layout.of(record["type"], record["ne"], record.get("nb") or ())


def _source(record: Record) -> Tensor:
    layout = layout_of(record)
    offset = record.get("offset") or 0
    if record.get("data") is None:
        return strided(layout, offset)
    data = np.frombuffer(base64.b64decode(record["data"], validate=True), np.uint8)
    info = TYPES[layout.type]
    require(data.size == layout.nbytes, f"data for {layout} must have {layout.nbytes} bytes, got {data.size}")
    root = new_tensor(layout.type, [data.size // info.size * info.block])
    return VIEW(replace(root, store=Store(data)), ne=layout.ne, nb=layout.nb)


def build(record: Record, knows_strides: bool = True) -> Tensor:
    """The node that a record describes, with stand-ins for its sources."""
    registry[record["op"]]  # an unknown op is the more telling cause
    return build_on(record, [source and _source(source) for source in record.get("src") or ()], knows_strides)


def build_on(record: Record, src: Sequence[Any], knows_strides: bool = True) -> Tensor:
    op = registry[record["op"]]
    wanted = layout_of(record)
    try:
        params = decode(op.params, record.get("op_params") or ())
    except GraphError as error:
        raise GraphError(f"{op.name}: {error}") from None
    options: dict[str, Any] = {"type": wanted.type, "ne": wanted.ne, "nb": wanted.nb, **params}
    node = op(*src, **options)
    if not knows_strides and (node.type, node.ne) == (wanted.type, wanted.ne):
        wanted = node.layout
    is_strided_like_source = not node.layout.same_places(wanted) and src and src[0].layout.same_places(wanted)
    if op.has_inplace and (record.get("in_place") or is_strided_like_source):
        node = op(*src, **options, in_place=True)
    require(node.layout.same_places(wanted), f"{op.name}: the result is {node.layout}, not {wanted}")
    require(node.params == params, f"{op.name}: the parameters are {node.params}, not {params}")
    return node


def to_record(node: Tensor, data: bool = True) -> Record:
    """A node as an object for a file of cases. Sources with data carry it, unless `data` is false."""
    words = list(node.op_params)
    while words and words[-1] == 0:
        words.pop()
    src = [source and _source_record(source, data) for source in node.src]
    record = {"op": node.op.name, **layout_record(node.layout), "op_params": words, "src": src}
    return record | ({"in_place": True} if node.in_place and node.op.has_inplace else {})


def layout_record(layout: Layout) -> Record:
    is_packed = layout == Layout.of(layout.type, layout.ne)
    return {"type": layout.type, "ne": list(layout.ne)} | ({} if is_packed else {"nb": list(layout.nb)})


def _source_record(source: Tensor, with_data: bool) -> Record:
    record = layout_record(source.layout)
    start = source.view_offs
    if with_data and source.root.store:
        data = source.root.store.read()[start : start + source.layout.nbytes]
        return record | {"data": base64.b64encode(data.tobytes()).decode()}
    return record | ({"offset": start} if start else {})
