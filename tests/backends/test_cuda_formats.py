"""formats.cuh is plain C++ but for a few instructions, so a host compiler can run it with no GPU."""

import ctypes
import math
import shutil
import subprocess

import numpy as np
import pytest

from ggmlops.codegen.decoders import CODEBOOKS, codebook
from ggmlops.core.types import QUANTISED, TYPES
from ggmlops.quants import decode
from ggmlops.quants.noise import random_blocks
from ggmlops_cuda_torch.kernels.nvrtc import source_of, text_of
from support import missing

BLOCK_TYPES = [type for type in QUANTISED if TYPES[type].block > 1]
INSTRUCTIONS = """
#define __device__
#define fmaf __builtin_fmaf
#define __popc __builtin_popcount
#define __ldg(place) (*(place))
#define pinned(value) (value)
#define in_register(value) (value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
struct uint2 { u32 x, y; };
u32 from_f8x2(u32 bytes);
u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }
u32 permute(u32 low, u32 high, u32 nibbles) {
    u32 picked = 0;
    for (int k = 0; k < 4; k++) {
        u32 nibble = nibbles >> 4 * k & 15;
        u32 byte = ((u64)high << 32 | low) >> nibble % 8 * 8 & 255;
        picked |= (nibble < 8 ? byte : byte / 128 * 255) << 8 * k;
    }
    return picked;
}
float from_f16(u32 bits) { return __uint_as_float(bits >> 15 << 31 | (bits & 0x7FFF) << 13) * 0x1p112f; }
"""
ENTRY = """
extern "C" void decode_{0}(float* values, int count, const u8* memory, int at, const u32* codebook) {{
    for (int k = 0; k < count; k++)
        values[k] = element<{0}>(
            group_in_row<{0}, 16>(memory, at, codebook, k / 64 * 2, k / 32 % 2, k / 16 % 2), k % 16);
}}"""


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    if not (compiler := shutil.which("c++")):
        missing("needs a C++ compiler")
    library = tmp_path_factory.mktemp("formats") / "formats.so"
    source = source_of({}, INSTRUCTIONS, text_of("formats.cuh"), *map(ENTRY.format, BLOCK_TYPES))
    command = [compiler, "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(library)


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_each_format_decodes_as_the_reference(formats, type):
    blocks = random_blocks(type, (64,), np.random.default_rng(0))
    memory = np.zeros(blocks.nbytes + 32, np.uint8)
    start = -memory.ctypes.data % 16
    at = math.gcd(16, TYPES[type].size) % 16  # as far off 16 bytes as a block can be
    memory[start + at :][: blocks.nbytes] = blocks.view(np.uint8)
    levels = codebook(CODEBOOKS[type]) if type in CODEBOOKS else np.zeros(1)
    want = decode(blocks, type)
    got = np.empty_like(want)
    getattr(formats, f"decode_{type}")(got.ctypes, got.size, memory[start:].ctypes, at, levels.ctypes)
    np.testing.assert_allclose(got, want, rtol=0, atol=2**-22)  # values up to 1, rounded in another order
