// mmvq's activations as f16: a chunk of up to sixteen columns, in a warp's registers. One `mma` takes eight.
// Each block rounds up to four columns for itself. More have been through pack.cu.

constexpr int OCTETS = (COLUMNS + 7) / 8;
constexpr int COLUMN_BYTES = 2 * CHUNK + 64;  // two neighbouring columns then lie in different banks
constexpr int PASSAGE_BYTES = IS_PACKED ? 0 : COLUMNS * COLUMN_BYTES;

struct Activations {
    Slice loaded[IS_PACKED ? 1 : COLUMNS];
    uint4 terms[OCTETS][8];
    float2 restoring[OCTETS];  // undoes the scaling of the two columns whose sums this lane gets

    __device__ void load(const Product& p, const Matrix& matrix, int chunk) {
        if (IS_PACKED) return;
#pragma unroll
        for (int i = 0; i < COLUMNS; i++) loaded[i].load(p, matrix.b + (i < 2 ? i : min(i, p.n - 1)) * p.b_steps[0], chunk);
    }

    __device__ void take(const Product& p, const Matrix& matrix, int chunk, u8* passage) {
        if constexpr (IS_PACKED)
            take_packed(p, matrix.head + (i64)matrix.image * p.heads, chunk);
        else
            narrow(passage);
    }

    __device__ void take_packed(const Product& p, i64 number, int chunk) {
        int lane = threadIdx.x % 32;
        const uint4* from = (const uint4*)p.packed + (number * ((p.k + CHUNK - 1) / CHUNK) + chunk) * OCTETS * 256 + lane;
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
            for (int i = 0; i < 8; i++) terms[octet][i] = from[256 * octet + 32 * i];
            auto factor = [&](int i) { return p.restoring[number * p.n + min(8 * octet + lane % 4 * 2 + i, p.n - 1)]; };
            restoring[octet] = {factor(0), factor(1)};
        }
    }

    __device__ void narrow(u8* passage) {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int column = 0; column < (IS_PACKED ? 0 : COLUMNS); column++) {
            auto [early, late] = loaded[column];
            Range range(warp_max(max(magnitude_bits(early), magnitude_bits(late))));
            uint2* to = (uint2*)(passage + column * COLUMN_BYTES) + (lane & 24) + lane % 4 * 2 + lane / 4 % 2;
            to[0] = {range.narrowed(early.x, early.z), range.narrowed(early.y, early.w)};
            to[32] = {range.narrowed(late.x, late.z), range.narrowed(late.y, late.w)};
            if (column < 2 || lane % 2) (column % 2 ? restoring[0].y : restoring[0].x) = range.restoring();
        }
        __syncwarp();
        const uint4* own = (const uint4*)(passage + lane / 4 % COLUMNS * COLUMN_BYTES) + lane % 4;
#pragma unroll
        for (int i = 0; i < 8; i++) terms[0][i] = own[4 * i];
        __syncwarp();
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
