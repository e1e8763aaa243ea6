// A quantised matrix times up to eight columns, which one `mma` takes at once.
//
// A block does TILES tiles of 16 rows, or with two matrices one tile of each. Its WARPS warps take the chunks
// in turns, each with STAGES of them on their way, and meet only to add up their sums. A warp rounds its own
// chunk of the activations to f16, so no launch has to prepare them.

constexpr int COLUMN_BYTES = 2 * CHUNK + 64;  // two neighbouring columns then lie in different banks
constexpr int STAGE_BYTES = TILES * TILE_BYTES;
constexpr int WARP_BYTES = STAGES * STAGE_BYTES + COLUMNS * COLUMN_BYTES;
constexpr bool EARLY_X = COLUMNS <= 4;  // the next chunk's activations have registers to wait in
constexpr int ROWS = IS_PAIRED ? 16 : 16 * TILES;
static_assert(WARPS * WARP_BYTES == SHARED_BYTES);

// This lane's eight elements of a chunk of each column.
__device__ inline void load_columns(float4 (&x)[COLUMNS][2], const Product& p, const float* b, int chunk) {
    int lane = threadIdx.x % 32;
    int at = chunk * CHUNK + lane % 4 * 64 + lane / 4 * 8;
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
        const float4* from = (const float4*)(b + (2 * column < COLUMNS ? column : min(column, p.n - 1)) * p.b_steps[0] + at);
        x[column][0] = at < p.k ? from[0] : float4{};
        x[column][1] = at < p.k ? from[1] : float4{};
    }
}

// Writes them in the order in which the lanes read them. Gives what undoes the scaling of this lane's two columns.
__device__ inline float2 narrow_columns(u8* narrow, const float4 (&x)[COLUMNS][2]) {
    int lane = threadIdx.x % 32;
    float2 restoring{};
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
        auto [early, late] = x[column];
        Range range(warp_max(max(magnitude_bits(early), magnitude_bits(late))));
        ((uint4*)(narrow + column * COLUMN_BYTES))[lane] = {
            range.narrowed(early.x, early.y), range.narrowed(early.z, early.w),
            range.narrowed(late.x, late.y), range.narrowed(late.z, late.w)};
        if (COLUMNS <= 2 || column / 2 == lane % 4) (column % 2 ? restoring.y : restoring.x) = range.restoring();
    }
    return restoring;
}

extern "C" __global__ __launch_bounds__(32 * WARPS, BLOCKS) void kernel(Product p, Operands operands) {
    extern __shared__ __align__(16) u8 shared[];
    int lane = threadIdx.x % 32;
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
    u8* own = shared + warp * WARP_BYTES;
    u8* narrow = own + STAGES * STAGE_BYTES;
    int chunks = (p.k + CHUNK - 1) / CHUNK;
    int bands = (p.m + ROWS - 1) / ROWS;
    int number = IS_BATCHED ? blockIdx.x / bands : 0;
    int top = (blockIdx.x - number * bands) * ROWS;

    Matrix matrix(p, number);
    if (IS_ROUTED) {
        wait_for_turn();
        matrix.follow_route(p, number);
        if (matrix.first >= matrix.stop) return;
    }
    Pieces pieces(p);
    Tile tiles[TILES];
#pragma unroll
    for (int i = 0; i < TILES; i++)
        tiles[i] = Tile(p, (IS_PAIRED && i ? p.second_a : p.a) + matrix.a_offset,
                        IS_PAIRED ? top : top + 16 * i);
    auto start = [&](int chunk, int stage) {
        if (chunk < chunks)
#pragma unroll
            for (int i = 0; i < TILES; i++) tiles[i].start_chunk(own + stage * STAGE_BYTES + i * TILE_BYTES, pieces, chunk);
        commit_copies();
    };
    if (!IS_ROUTED && !IS_CONSTANT) wait_for_turn();
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) start(warp + stage * WARPS, stage);
    if (!IS_ROUTED && IS_CONSTANT) wait_for_turn();

    float totals[TILES][4] = {};
    float4 x[COLUMNS][2];
    load_columns(x, p, matrix.b, warp);
    for (int chunk = warp, stage = 0; chunk < chunks; chunk += WARPS, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        float2 restoring = narrow_columns(narrow, x);
        if (EARLY_X) load_columns(x, p, matrix.b, chunk + WARPS);
        await_copies<STAGES - 1>();
        __syncwarp();
        const uint4* column = (const uint4*)(narrow + lane / 4 % COLUMNS * COLUMN_BYTES) + lane % 4;
        float sums[TILES][4] = {};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            uint4 early = column[8 * quarter];
            uint4 late = column[8 * quarter + 4];
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                u32 a[16];
                tiles[i].decode(a, p, own + stage * STAGE_BYTES + i * TILE_BYTES, chunk, quarter);
                mma(sums[i], a, early.x, early.y);
                mma(sums[i], a + 4, early.z, early.w);
                mma(sums[i], a + 8, late.x, late.y);
                mma(sums[i], a + 12, late.z, late.w);
            }
        }
        __syncwarp();
        if (!EARLY_X) load_columns(x, p, matrix.b, chunk + WARPS);
        start(chunk + STAGES * WARPS, stage);
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++)
            totals[i / 4][i % 4] = fmaf(sums[i / 4][i % 4], i % 2 ? restoring.y : restoring.x, totals[i / 4][i % 4]);
    }

    if (threadIdx.x == 32 * WARPS - 1) fetch_ahead(p);

    // Each warp leaves its sums, by column and then by row, where its activations were.
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++)
        if (int column = lane % 4 * 2 + i % 2; column < COLUMNS)
            ((float*)narrow)[column * 16 * TILES + i / 2 * 8 + lane / 4] = totals[i / 4][i % 4];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < ROWS * COLUMNS; i += 32 * WARPS) {
        int row = top + i % ROWS;
        int column = i / ROWS;
        if (row >= p.m || column >= p.n) continue;
        auto total = [&](const u8* a, int place) {
            float sum = 0;
#pragma unroll
            for (int k = 0; k < WARPS; k++) sum += ((float*)(shared + k * WARP_BYTES + STAGES * STAGE_BYTES))[place];
            return checked(sum * Type::UNIT, p, matrix, a, row, column);
        };
        int place = column * 16 * TILES + i % ROWS;
        float second_sum = IS_PAIRED ? total(p.second_a, place + 16) : 0;
        epilogue(operands, total(p.a, place), second_sum, row, column, matrix.head, matrix.image)();
    }
}
