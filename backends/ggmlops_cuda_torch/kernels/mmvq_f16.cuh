// mmvq's activations as f16: a chunk of up to sixteen columns, in a warp's registers. One `mma` takes eight.
// Each block rounds them for itself, unless they are many and long: those have been through pack.cu.

constexpr int OCTETS = (COLUMNS + 7) / 8;
constexpr int COLUMN_BYTES = 2 * CHUNK + 64;  // two neighbouring columns then lie in different banks
constexpr int PASSING = COLUMNS < 4 ? COLUMNS : 4;  // columns at a time
constexpr int PASSAGE_BYTES = IS_PACKED ? 0 : PASSING * COLUMN_BYTES;

struct Activations {
    Slice loaded[COLUMNS];
    uint4 terms[OCTETS][8];
    float2 restoring[OCTETS];  // undoes the scaling of the two columns whose sums this lane gets

    __device__ void load_from(int first, const Product& p, const Matrix& matrix, int chunk) {
#pragma unroll
        for (int i = first; i < first + PASSING; i++) loaded[i].load(p, matrix.b + (i < 2 ? i : min(i, p.n - 1)) * p.b_steps[0], chunk);
    }

    // Ahead of their turn, if the registers can hold them.
    __device__ void load(const Product& p, const Matrix& matrix, int chunk) {
        if (!IS_PACKED && COLUMNS == PASSING) load_from(0, p, matrix, chunk);
    }

    __device__ void take(const Product& p, const Matrix& matrix, int chunk, u8* passage) {
        if constexpr (IS_PACKED)
            take_packed(p, matrix.head + (i64)matrix.image * p.heads, chunk);
        else
            narrow(p, matrix, chunk, passage);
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

    // The next columns are on their way while these pass.
    __device__ void narrow(const Product& p, const Matrix& matrix, int chunk, u8* passage) {
        int lane = threadIdx.x % 32;
        if (COLUMNS > PASSING) load_from(0, p, matrix, chunk);
#pragma unroll
        for (int first = 0; first < COLUMNS; first += PASSING) {
            if (first + PASSING < COLUMNS) load_from(first + PASSING, p, matrix, chunk);
#pragma unroll
            for (int column = first; column < first + PASSING; column++) {
                auto [early, late] = loaded[column];
                Range range(warp_max(max(magnitude_bits(early), magnitude_bits(late))));
                uint2* to = (uint2*)(passage + column % PASSING * COLUMN_BYTES) + (lane & 24) + lane % 4 * 2 + lane / 4 % 2;
                to[0] = {range.narrowed(early.x, early.z), range.narrowed(early.y, early.w)};
                to[32] = {range.narrowed(late.x, late.z), range.narrowed(late.y, late.w)};
                float2& factors = restoring[column / 8];
                if (column % 8 < 2 || lane % 4 == column % 8 / 2) (column % 2 ? factors.y : factors.x) = range.restoring();
            }
            __syncwarp();
            const uint4* own = (const uint4*)(passage + lane / 4 % PASSING * COLUMN_BYTES) + lane % 4;
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (first % 8 == 0 || lane >= 16) terms[first / 8][i] = own[4 * i];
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
