// mmvq's activations as f16: a chunk of up to sixteen columns, in a warp's registers. One `mma` takes eight.

constexpr int NARROWED = LOADED < 4 ? LOADED : 4;  // columns at a time
constexpr int COLUMN_BYTES = 2 * CHUNK + 64;       // two neighbouring columns then lie in different banks
constexpr int PASSAGE_BYTES = NARROWED * COLUMN_BYTES;

struct Activations {
    uint4 terms[OCTETS][8];
    float2 restoring[OCTETS];  // undoes the scaling of the two columns whose sums this lane gets

    __device__ void set(int octet, const Loaded& x, u8* passage) {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int first = 0; first < LOADED; first += NARROWED) {
#pragma unroll
            for (int column = first; column < first + NARROWED; column++) {
                auto [early, late] = x[column];
                Range range(warp_max(max(magnitude_bits(early), magnitude_bits(late))));
                uint2* to = (uint2*)(passage + (column - first) * COLUMN_BYTES) + (lane & 24) + lane % 4 * 2 + lane / 4 % 2;
                to[0] = {range.narrowed(early.x, early.z), range.narrowed(early.y, early.w)};
                to[32] = {range.narrowed(late.x, late.z), range.narrowed(late.y, late.w)};
                float& undoing = column % 2 ? restoring[octet].y : restoring[octet].x;
                if (column < 2 || column / 2 == lane % 4) undoing = range.restoring();
            }
            __syncwarp();
            const uint4* own = (const uint4*)(passage + lane / 4 % NARROWED * COLUMN_BYTES) + lane % 4;
            if (lane / 4 >= first)
#pragma unroll
                for (int i = 0; i < 8; i++) terms[octet][i] = own[4 * i];
            __syncwarp();
        }
    }

    // Calls `add(row, column, sum, factor)` for each of the tile's sums, in one lane.
    template <class Add> __device__ void multiply(const Tile& tile, const Product& p, const u8* staged, int chunk, Add add) const {
        int lane = threadIdx.x % 32;
        float parts[2][4] = {};  // one for each octet, or else two that do not wait for each other
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            u32 a[16];
            tile.decode(a, p, staged, chunk, quarter);
#pragma unroll
            for (int half = 0; half < 2; half++)
#pragma unroll
                for (int i = 0; i < OCTETS; i++) {
                    uint4 b = terms[i][2 * quarter + half];
                    mma(parts[OCTETS > 1 ? i : 0], a + 8 * half, b.x, b.y);
                    mma(parts[OCTETS > 1 ? i : 1], a + 8 * half + 4, b.z, b.w);
                }
        }
#pragma unroll
        for (int i = 0; i < 4 * OCTETS; i++)
            if (int column = i / 4 * 8 + lane % 4 * 2 + i % 2; column < COLUMNS) {
                float sum = OCTETS > 1 ? parts[i / 4][i % 4] : parts[0][i] + parts[1][i];
                add(i / 2 % 2 * 8 + lane / 4, column, sum, i % 2 ? restoring[i / 4].y : restoring[i / 4].x);
            }
    }
};
