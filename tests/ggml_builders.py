"""A worker that also calls ggml's builders, and can be ggml's RPC server. It imports no ggmlops."""

import ctypes
from ctypes import c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

from worker.bindings import Tensor
from worker.graphs import make_tensors
from worker.server import Server

PARAMETER = 4  # in ggml_tensor_flag


class Builders(Server):
    def build(self, specs, calls):
        """Call a builder, then setters on its result. A tensor is passed as ("tensor", position in specs)."""
        context = self.ggml.context(len(specs) + 64)
        tensors = make_tensors(self.ggml, context, specs)

        def to_c(value):
            match value:
                case ("tensor", position):
                    return c_void_p(tensors[position])
                case ("int32[]" | "int64[]" as kind, numbers):
                    return ((c_int32 if kind == "int32[]" else c_int64) * len(numbers))(*numbers)
                case float():
                    return c_float(value)
            return c_int64(value or 0)  # as wide as a pointer, and its low half serves as an int

        if calls[0][0].startswith("ggml_opt_step"):  # these insist on weights marked as parameters
            Tensor.from_address(tensors[calls[0][1][0][1]]).flags |= PARAMETER

        result = None
        for name, arguments in calls:
            function = self.ggml.symbol(name)
            function.restype = c_void_p
            returned = function(c_void_p(result or context), *map(to_c, arguments))
            result = result or returned

        def layout(address):
            tensor = Tensor.from_address(address)
            return tensor.type, tuple(tensor.ne), tuple(tensor.nb)

        node = Tensor.from_address(result)
        sources = [source and layout(source) for source in node.src]
        while sources and sources[-1] is None:
            sources.pop()
        built = node.op, tuple(node.op_params), layout(result), sources, bool(node.view_src)
        self.ggml.free(context)
        return built

    def serve_rpc(self, endpoint):
        ggml = self.ggml
        registry = ggml.backend_reg_by_name(b"RPC")
        start = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_rpc_start_server")
        cpu = (c_void_p * 1)(ggml.backend_dev_by_name(b"CPU"))
        signature = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
        signature(start)(endpoint.encode(), None, 1, 1, cpu)
