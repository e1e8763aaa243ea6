// Columns of f32 as mmq or mmvq reads them: scaled into f16's range and filled up to whole chunks. A block does one.
//
// For mmq the result is [64 terms, columns filled up to 8, steps, matrices]. The terms are in the order in which the lanes
// decode the weights, and each 16 bytes of them are swizzled with the column, as `wgmma` reads them.
// FOR_MMVQ it is [8 terms, 32 lanes, 8 loads, octets of columns, chunks, matrices], as `mma` takes them.

struct Columns {
    u8* packed;
    float* restoring;
    const float* b;
    i64 steps[3];
    int k, n, heads;
};

extern "C" __global__ __launch_bounds__(THREADS) void kernel(Columns p) {
    __shared__ u32 largest[THREADS / 32];
    u32 matrix = blockIdx.x / p.n;
    u32 column = blockIdx.x % p.n;
    const float* b = p.b + column * p.steps[0] + matrix % p.heads * p.steps[1] + matrix / p.heads * p.steps[2];
    int length = p.k + 255 & ~255;
    // A slice, the 16 terms of one `mma`, is four neighbours from each quarter of a chunk: the even ones, then the odd.
    auto load = [&](float4(&x)[4], int slice) {
#pragma unroll
        for (int t = 0; t < 4; t++) {
            int at = slice / 16 * 256 + 64 * t + slice % 16 * 4;
            x[t] = at < p.k ? *(const float4*)(b + at) : float4{};
        }
    };
    wait_for_turn();
    float4 x[4];
    u32 bits = 0;
    int slice = threadIdx.x;
    for (; slice < length / 16; slice += THREADS) {
        load(x, slice);
#pragma unroll
        for (int t = 0; t < 4; t++) bits = max(bits, magnitude_bits(x[t]));
    }
    bits = warp_max(bits);
    if (threadIdx.x % 32 == 0) largest[threadIdx.x / 32] = bits;
    __syncthreads();
    Range range(warp_max(largest[threadIdx.x % (THREADS / 32)]));
    if (threadIdx.x == 0) p.restoring[blockIdx.x] = range.restoring();
    i64 columns = p.n + 7 & ~7;
    for (slice -= THREADS; slice >= 0; slice -= THREADS) {  // backwards, since the last is still at hand
        u32 even[4], odd[4];
#pragma unroll
        for (int t = 0; t < 4; t++) {
            even[t] = range.narrowed(x[t].x, x[t].z);
            odd[t] = range.narrowed(x[t].y, x[t].w);
        }
        if (FOR_MMVQ) {
            i64 octet = (((i64)matrix * (length / 256) + slice / 16) * columns + column) / 8;
            uint2* terms = (uint2*)p.packed + 512 * octet + slice % 16 / 2 * 64 + column % 8 * 8 + slice % 2;
#pragma unroll
            for (int t = 0; t < 4; t++) terms[2 * t] = {even[t], odd[t]};
        } else {
            uint4* terms = (uint4*)p.packed + (((i64)matrix * (length / 64) + slice / 4) * columns + column) * 8;
            terms[slice % 4 * 2 ^ column % 8] = {even[0], even[1], even[2], even[3]};
            terms[slice % 4 * 2 + 1 ^ column % 8] = {odd[0], odd[1], odd[2], odd[3]};
        }
        if (slice >= THREADS) load(x, slice - THREADS);
    }
}
