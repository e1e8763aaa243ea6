"""Nodes as ggml's tensors, and lists of them as graphs on one backend."""

from __future__ import annotations

from .bindings import Failure, Ggml, Tensor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    Place = tuple[int, int]  # a buffer's number, and an offset in it
    # type, ne, nb, the position of the tensor that it is a view of, view_offs, and where a root lies
    TensorSpec = tuple[int, Sequence[int], Sequence[int], int | None, int, Place | None]
    # op, op_params, the tensors, and the positions among them of the result and of each source
    NodeSpec = tuple[int, Sequence[int], Sequence[TensorSpec], int, Sequence[int | None]]

_I8 = 24


def make_tensors(ggml: Ggml, context: int, specs: Sequence[TensorSpec]) -> list[int]:
    """Leaves and views of leaves, with no memory."""
    made: list[int] = []
    for type, ne, nb, root, view_offs, _ in specs:
        made.append(ggml.new_tensor_4d(context, type, *ne))
        tensor = Tensor.from_address(made[-1])
        tensor.nb[:] = nb
        if root is not None:
            tensor.view_src = made[root]
            tensor.view_offs = view_offs
    return made


def make_node(ggml: Ggml, context: int, node: NodeSpec) -> list[int]:
    """The node's tensors, with the op set on the result."""
    op, words, specs, result, sources = node
    made = make_tensors(ggml, context, specs)
    tensor = Tensor.from_address(made[result])
    tensor.op = op
    tensor.op_params[:] = words
    tensor.src[: len(sources)] = [None if index is None else made[index] for index in sources]
    return made


class Buffer:
    """Memory on a backend. ggml reads and writes only tensors, so `whole` is one of all its bytes."""

    def __init__(self, ggml: Ggml, backend: int, nbytes: int) -> None:
        self._ggml = ggml
        self.address = ggml.backend_alloc_buffer(backend, max(nbytes, 1))
        if not self.address:
            raise Failure(f"cannot allocate {nbytes:,} bytes")
        self._context = ggml.context(1)
        self.whole = self.span(self._context, 0, max(nbytes, 1))

    def put(self, tensor: int, offset: int) -> int:
        base = self._ggml.backend_buffer_get_base(self.address)
        self._ggml.backend_tensor_alloc(self.address, tensor, base + offset)
        return tensor

    def span(self, context: int, offset: int, nbytes: int) -> int:
        return self.put(self._ggml.new_tensor_4d(context, _I8, nbytes, 1, 1, 1), offset)

    def free(self) -> None:
        self._ggml.backend_buffer_free(self.address)
        self._ggml.free(self._context)


class Program:
    """Graphs, with copies between them, and the memory that only they use."""

    def __init__(self, ggml: Ggml, backend: int, buffers: Mapping[int, Buffer]) -> None:
        self._ggml = ggml
        self._backend = backend
        self._buffers = buffers
        self._steps: list[int | tuple[int, int]] = []  # a graph, or a copy's source and destination
        self._pending: list[tuple[int, int]] = []  # results for the next graph, with their counts of tensors
        self._contexts: list[int] = []
        self._own: list[Buffer] = []

    def add_copy(self, src: Place, dst: Place, nbytes: int) -> None:
        context = self._context(2)
        self._copy(*(self._buffers[number].span(context, offset, nbytes) for number, offset in (src, dst)))

    def add_node(self, node: NodeSpec) -> None:
        """Some backends work in room that they ask for behind a tensor: such a tensor runs in a copy."""
        ggml = self._ggml
        _, _, specs, result, _ = node
        context = self._context(3 * len(specs))
        copy_back = None
        tensors = make_node(ggml, context, node)
        for index, (tensor, (*_, place)) in enumerate(zip(tensors, specs, strict=True)):
            if place is None:
                ggml.backend_view_init(tensor)
                continue
            buffer = self._buffers[place[0]]
            offset = place[1]
            nbytes = ggml.nbytes(tensor)
            if (needed := ggml.backend_buffer_get_alloc_size(buffer.address, tensor)) > nbytes:
                home = buffer.span(context, offset, nbytes)
                buffer = Buffer(ggml, self._backend, needed)
                offset = 0
                self._own.append(buffer)
                self._copy(home, away := buffer.span(context, 0, nbytes))
                if index in (result, specs[result][3]):
                    copy_back = away, home
            buffer.put(tensor, offset)
        self._pending.append((tensors[result], len(tensors)))
        if copy_back:
            self._copy(*copy_back)

    def end_graph(self) -> None:
        if not self._pending:
            return
        ggml = self._ggml
        size = sum(count for _, count in self._pending)
        graph = ggml.new_graph_custom(self._context(0, ggml.graph_overhead_custom(size, False)), size, False)
        for result, _ in self._pending:
            ggml.build_forward_expand(graph, result)
        self._steps.append(graph)
        self._pending.clear()

    def run(self) -> None:
        for step in self._steps:
            if isinstance(step, tuple):
                self._ggml.backend_tensor_copy(*step)
            elif status := self._ggml.backend_graph_compute(self._backend, step):
                raise Failure(f"ggml_backend_graph_compute gave the status {status}")
        self._ggml.backend_synchronize(self._backend)

    def free(self) -> None:
        for buffer in self._own:
            buffer.free()
        for context in self._contexts:
            self._ggml.free(context)

    def _context(self, tensors: int, extra: int = 0) -> int:
        self._contexts.append(self._ggml.context(tensors, extra))
        return self._contexts[-1]

    def _copy(self, src: int, dst: int) -> None:
        self.end_graph()
        self._steps.append((src, dst))
