"""A third party's backend, with a right kernel and faulty ones."""

import numpy as np

import ggmlops as gg
from ggmlops.runtime.backend import Backend, Capabilities, Device, DeviceInfo, Verdict

CASE = {"op": "ADD", "type": "f32", "ne": [40], "src": [{"type": "f32", "ne": [40]}] * 2}


class Plugin(Backend):
    """ADD of packed f32, by a function of the memory from each tensor's start to its buffer's end."""

    name = "plugin"

    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def supports_op(self, node, which=None):
        return Verdict(True) if node.op.name == "ADD" else Verdict(False, "plugin only adds")

    def discover(self):
        yield DeviceInfo("plugin", "plugin", "0", "NumPy", "cpu", Capabilities())

    def connect(self, info):
        return PluginDevice(self, info)


class PluginDevice(Device):
    def allocate(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def write(self, buffer, offset, data):
        buffer[offset : offset + data.size] = data

    def read(self, buffer, offset, nbytes):
        return buffer[offset : offset + nbytes].copy()

    def bind(self, steps):
        def replay():
            for call in steps:
                arrays = [buffer[offset:].view(np.float32) for buffer, offset in (call.dst, *call.src)]
                self.backend.kernel(call.node.layout.count, *arrays)

        return replay

    def wait(self):
        pass


def right(n, out, a, b):
    out[:n] = a[:n] + b[:n]


def wrong(n, out, a, b):
    right(n, out, a, b)
    out[17] += 0.01


def fails(n, out, a, b):
    raise gg.DeviceError("plugin: the launch failed")
