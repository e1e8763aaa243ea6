// A quantised matrix times a few columns, of which one `mma` takes eight at once.
//
// The blocks take tiles of 16 rows in turns; if IS_PAIRED, one of each matrix. A block's WARPS warps share out
// the chunks of a row. A warp rounds its chunk of the activations to f16 and keeps it in registers while the
// block's tiles pass by, with STAGES of them on their way. The warps meet only after HELD tiles, to add up their
// sums. Unless each has ONE_CHUNK, a block has no more tiles than that.

constexpr int MATRICES = 1 + IS_PAIRED;
constexpr int OCTETS = (COLUMNS + 7) / 8;
constexpr int LOADED = COLUMNS < 8 ? COLUMNS : 8;      // columns at a time
constexpr int NARROWED = COLUMNS < 4 ? COLUMNS : 4;
constexpr int COLUMN_BYTES = 2 * CHUNK + 64;  // two neighbouring columns then lie in different banks
constexpr int SUMS = 16 * COLUMNS;            // of a tile
constexpr int WARP_BYTES = STAGES * TILE_BYTES + NARROWED * COLUMN_BYTES + 4 * HELD * SUMS;
constexpr bool LOADS_EARLY = !ONE_CHUNK && COLUMNS <= 4;  // the next chunk's activations have registers to wait in
static_assert(WARPS * WARP_BYTES == SHARED_BYTES && HELD % MATRICES == 0);

// This lane's eight elements of a chunk of each column from `first` on.
__device__ inline void load_columns(float4 (&x)[LOADED][2], const Product& p, const float* b, int chunk, int first) {
    int lane = threadIdx.x % 32;
    int at = chunk * CHUNK + lane % 4 * 64 + lane / 4 * 8;
#pragma unroll
    for (int i = 0; i < LOADED; i++) {
        int column = 2 * (first + i) < COLUMNS ? first + i : min(first + i, p.n - 1);
        const float4* from = (const float4*)(b + column * p.b_steps[0] + at);
        x[i][0] = at < p.k ? from[0] : float4{};
        x[i][1] = at < p.k ? from[1] : float4{};
    }
}

// Eight columns' chunk as `mma` takes it, and what undoes the scaling of the two whose sums this lane gets.
struct Octet {
    uint4 terms[8];
    float2 restoring;

    __device__ void narrow(const float4 (&x)[LOADED][2], u8* through) {
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int first = 0; first < LOADED; first += NARROWED) {
#pragma unroll
            for (int column = first; column < first + NARROWED; column++) {
                auto [early, late] = x[column];
                Range range(warp_max(max(magnitude_bits(early), magnitude_bits(late))));
                ((uint4*)(through + (column - first) * COLUMN_BYTES))[lane] = {
                    range.narrowed(early.x, early.z), range.narrowed(early.y, early.w),
                    range.narrowed(late.x, late.z), range.narrowed(late.y, late.w)};
                if (column < 2 || column / 2 == lane % 4) (column % 2 ? restoring.y : restoring.x) = range.restoring();
            }
            __syncwarp();
            const uint4* own = (const uint4*)(through + lane / 4 % NARROWED * COLUMN_BYTES) + lane % 4;
            if (lane / 4 >= first)
#pragma unroll
                for (int i = 0; i < 8; i++) terms[i] = own[4 * i];
            __syncwarp();
        }
    }
};

// By column and then by row, but with the columns of neighbouring lanes in different banks.
__device__ inline int place_of(int row, int column) { return 16 * column + row ^ column / 2 % 4 * 8; }

// Adds the products of one chunk of a tile to the warp's sums.
__device__ inline void multiply(float* sums, const Tile& tile, const Product& p, const u8* staged, int chunk,
                                const Octet (&octets)[OCTETS], bool is_first) {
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
                uint4 b = octets[i].terms[2 * quarter + half];
                mma(parts[OCTETS > 1 ? i : 0], a + 8 * half, b.x, b.y);
                mma(parts[OCTETS > 1 ? i : 1], a + 8 * half + 4, b.z, b.w);
            }
    }
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++)
        if (int column = i / 4 * 8 + lane % 4 * 2 + i % 2; column < COLUMNS) {
            float part = OCTETS > 1 ? parts[i / 4][i % 4] : parts[0][i] + parts[1][i];
            float restoring = i % 2 ? octets[i / 4].restoring.y : octets[i / 4].restoring.x;
            float& sum = sums[place_of(i / 2 % 2 * 8 + lane / 4, column)];
            sum = fmaf(part, restoring, ONE_CHUNK || is_first ? 0 : sum);
        }
}

// `block` counts from this product's first.
__device__ inline void run(const Product& p, const Operands& operands, u8* shared, int block) {
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
    u8* stages = shared + warp * WARP_BYTES;
    u8* narrow = stages + STAGES * TILE_BYTES;
    float* sums = (float*)(narrow + NARROWED * COLUMN_BYTES);
    int chunks = (p.k + CHUNK - 1) / CHUNK;
    int number = IS_BATCHED ? block / p.blocks : 0;
    int first_band = block - number * p.blocks;
    int tiles = MATRICES * (p.bands + (first_band < p.longer_blocks));

    Matrix matrix(p, number);
    if (IS_ROUTED || !IS_CONSTANT) wait_for_turn();
    if (IS_ROUTED) matrix.follow_route(p, number);
    if (IS_ROUTED && matrix.first >= matrix.stop) return;
    auto top = [&](int index) { return 16 * (first_band + index / MATRICES * p.blocks); };
    auto tile = [&](int index) { return Tile(p, (index % MATRICES ? p.second_a : p.a) + matrix.a_offset, top(index)); };

    Pieces pieces(p);
    int next_chunk = warp;
    int next_tile = 0;
    auto start_next = [&](int stage) {
        if (next_chunk < chunks) tile(next_tile).start_chunk(stages + stage * TILE_BYTES, pieces, next_chunk);
        commit_copies();
        if (++next_tile == tiles) {
            next_tile = 0;
            next_chunk += WARPS;
        }
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++) start_next(stage);
    if (threadIdx.x == 0) fetch_ahead(p, block);
    if (!IS_ROUTED && IS_CONSTANT) wait_for_turn();

    Octet octets[OCTETS];
    float4 x[LOADED][2];
    auto prepare = [&](int chunk) {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            if (!LOADS_EARLY) load_columns(x, p, matrix.b, chunk, 8 * i);
            octets[i].narrow(x, narrow);
        }
        if (LOADS_EARLY) load_columns(x, p, matrix.b, chunk + WARPS, 0);
    };
    if (LOADS_EARLY) load_columns(x, p, matrix.b, warp, 0);
    if (ONE_CHUNK) prepare(warp);
    int stage = 0;
    int done = 0;
    do {
        int held = min(tiles - done, HELD);
        int chunk = warp;
        do {
            if (!ONE_CHUNK) prepare(chunk);
#pragma unroll 1
            for (int i = 0; i < held; i++, stage = stage + 1 < STAGES ? stage + 1 : 0) {
                await_copies<STAGES - 1>();
                __syncwarp();
                multiply(sums + i * SUMS, tile(done + i), p, stages + stage * TILE_BYTES, chunk, octets, chunk == warp);
                __syncwarp();
                start_next(stage);
            }
        } while (!ONE_CHUNK && (chunk += WARPS) < chunks);

        __syncthreads();
#pragma unroll 1
        for (int i = threadIdx.x; i < held / MATRICES * SUMS; i += 32 * WARPS) {
            int index = i / SUMS * MATRICES;
            int row = top(done + index) + i % 16;
            int column = i / 16 % COLUMNS;
            if (row >= p.m || column >= p.n) continue;
            auto total = [&](const u8* a, int index) {
                const float* parts = sums - warp * (WARP_BYTES / 4) + index * SUMS + place_of(i % 16, column);
                float sum = 0;
#pragma unroll
                for (int k = 0; k < WARPS; k++) sum += parts[k * (WARP_BYTES / 4)];
                return checked(sum * Type::UNIT, p, matrix, a, row, column);
            };
            float second_sum = IS_PAIRED ? total(p.second_a, index + 1) : 0;
            epilogue(operands, total(p.a, index), second_sum, row, column, matrix.head, matrix.image)();
        }
        done += HELD;
        if (ONE_CHUNK && done < tiles) __syncthreads();
    } while (ONE_CHUNK && done < tiles);
}
