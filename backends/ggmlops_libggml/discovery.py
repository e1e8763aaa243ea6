"""The devices of whichever build of ggml is named."""

from collections.abc import Iterator
from typing import Literal

from ggmlops.core.errors import DeviceError, unknown
from ggmlops.core.host import thread_count
from ggmlops.core.tensor import Tensor
from ggmlops.interop.upstream import Numbering, RealGgml
from ggmlops.runtime.backend import YES, Capabilities, Device, DeviceInfo, Verdict

from . import supports
from .device import GgmlDevice
from .library import endpoint, named

_CPU, _GPUS = 0, (1, 2)  # in enum ggml_backend_dev_type
_SOFTWARE_DRIVERS = ("llvmpipe", "swiftshader")  # which ggml lists as GPUs


class GgmlBackend(RealGgml):
    name = "ggml"
    priority = -1  # its gates can be wrong, so "auto" prefers any other GPU backend

    def numbering(self) -> Numbering:
        return named().numbering

    def supports_op(self, node: Tensor, which: str | None = None) -> Verdict:
        if not node.computes:
            return YES
        which = which if which and endpoint(which) else self.find(which).which
        return supports.verdict(named(), which, node)

    def known_fault(self, node: Tensor, which: str | None = None) -> str | None:
        fault = supports.cpu_fault(node)
        return fault if fault and not endpoint(which or "") and self.find(which).which == "CPU" else None

    def discover(self) -> Iterator[DeviceInfo]:
        library = named()
        if not library.devices:
            raise DeviceError(f"the ggml in {library.folder} has no device; its backends belong beside it")
        devices = sorted(library.devices, key=lambda device: device[2] != _CPU)
        for which, about, type, memory in devices:
            is_gpu = type in _GPUS and not any(name in about.lower() for name in _SOFTWARE_DRIVERS)
            about += f", {thread_count()} threads" if type == _CPU else ""
            # An accelerator such as BLAS reports no memory, since it works in the host's.
            yield self._info(which, about, "gpu" if is_gpu else "cpu", memory or devices[0][3])

    def find(self, which: str | None) -> DeviceInfo:
        if which and (address := endpoint(which)):
            library = named()
            library.worker(which)
            return self._info(
                which,
                f"the RPC server at {address}, whose gate always says yes",
                "remote",
                library.memory[which],
            )
        infos = list(self.discover())
        for info in infos:
            if which is None or which.lower() in (info.which.lower(), info.kind):
                return info
        raise DeviceError(unknown("device", f"{self.name}:{which}", [info.name for info in infos]))

    def connect(self, info: DeviceInfo) -> Device:
        return GgmlDevice(self, info, named())

    def open(self, which: str | None = None) -> Device:
        # Tensors with data remember their copies by Device, so a device that lost them must be a new one.
        library = named()
        with self._opening:
            self._devices = {
                key: device
                for key, device in self._devices.items()
                if isinstance(device, GgmlDevice)
                and device.library is library
                and device.first_worker.is_alive
            }
        return super().open(which)

    def start_afresh(self, device: Device) -> None:
        assert isinstance(device, GgmlDevice)
        device.library.retire(device.info.which)

    def _info(self, which: str, about: str, kind: Literal["cpu", "gpu", "remote"], memory: int) -> DeviceInfo:
        description = f"ggml {self.numbering().version} on {about}"
        limits = Capabilities(memory, memory) if memory else Capabilities()
        return DeviceInfo(f"{self.name}:{which}", self.name, which, description, kind, limits)
