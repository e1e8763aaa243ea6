"""Compiles WGSL without the clamp on each index and the counter in each loop that wgpu adds for a browser.

As on the other backends, a kernel itself keeps within its operands. Only the C interface can ask for that.
"""

from typing import Any

from wgpu.backends.wgpu_native._api import GPUShaderModule, libf, new_struct_p, to_c_string_view
from wgpu.backends.wgpu_native._ffi import ffi, lib

_NO_CHECKS = 0


def shader_module(device: Any, source: str) -> Any:
    text = new_struct_p("WGPUShaderSourceWGSL *", code=to_c_string_view(source))
    text.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chain = ffi.cast("WGPUChainedStruct *", text)
    descriptor = new_struct_p("WGPUShaderModuleDescriptor *", nextInChain=chain)
    handle = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, _NO_CHECKS)
    return GPUShaderModule("", handle, device)
