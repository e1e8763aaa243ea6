// How mmvq loads a chunk of its activations, eight columns at a time.

constexpr int OCTETS = (COLUMNS + 7) / 8;
constexpr int LOADED = COLUMNS < 8 ? COLUMNS : 8;
using Loaded = float4[LOADED][2];

// Lane 4g + t gets four elements from 64t + 4g on, and the four that lie 32 further.
__device__ inline void load_columns(Loaded& x, const Product& p, const float* b, int chunk, int octet) {
    int lane = threadIdx.x % 32;
    int at = chunk * CHUNK + lane % 4 * 64 + lane / 4 * 4;
#pragma unroll
    for (int i = 0; i < LOADED; i++) {
        int column = 2 * (8 * octet + i) < COLUMNS ? 8 * octet + i : min(8 * octet + i, p.n - 1);
        const float4* from = (const float4*)(b + column * p.b_steps[0] + at);
        x[i][0] = at < p.k ? from[0] : float4{};
        x[i][1] = at + 32 < p.k ? from[8] : float4{};
    }
}
