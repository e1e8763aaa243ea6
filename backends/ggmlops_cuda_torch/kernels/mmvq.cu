// A quantised matrix times a few columns.
//
// The blocks take tiles of 16 rows in turns; if IS_PAIRED, one of each matrix. A block's WARPS warps share out
// the chunks of a row. A warp keeps its chunk of the `Activations` in registers while the
// block's tiles pass by, with STAGES of them on their way. The warps meet only after HELD tiles, to add up their
// sums. Unless each has ONE_CHUNK, a block has no more tiles than that.

constexpr int MATRICES = 1 + IS_PAIRED;
constexpr int SUMS = 16 * COLUMNS;  // of a tile
constexpr int SUMS_START = ONE_CHUNK ? 0 : PASSAGE_BYTES;  // one chunk has passed before there are sums
constexpr int SUMS_END = SUMS_START + 4 * HELD * SUMS;
constexpr int WARP_BYTES = STAGES * TILE_BYTES + (SUMS_END > PASSAGE_BYTES ? SUMS_END : PASSAGE_BYTES);
static_assert(WARPS * WARP_BYTES == SHARED_BYTES && HELD % MATRICES == 0);

// By column and then by row, but with the columns of neighbouring lanes in different banks.
__device__ inline int place_of(int row, int column) { return 16 * column + row ^ column / 2 % 4 * 8; }

// `block` counts from this product's first.
__device__ inline void run(const Product& p, const Operands& operands, u8* shared, int block) {
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
    u8* stages = shared + warp * WARP_BYTES;
    u8* passage = stages + STAGES * TILE_BYTES;
    float* sums = (float*)(passage + SUMS_START);
    int chunks = (p.k + CHUNK - 1) / CHUNK;
    int number = IS_BATCHED ? block / p.blocks : 0;
    int first_band = block - number * p.blocks;
    int tiles = MATRICES * (p.bands + (first_band < p.longer_blocks));

    Matrix matrix(p, number);
    if (IS_ROUTED || !IS_CONSTANT) wait_for_turn();
    if (IS_ROUTED) matrix.follow_route(p);
    if (HAS_ROWS && matrix.first >= matrix.stop) return;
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
    if (!IS_ROUTED && IS_CONSTANT) wait_for_turn();

    Activations activations;
    auto prepare = [&](int chunk) {
        activations.take(p, matrix, chunk, passage);
        if (!ONE_CHUNK) activations.load(p, matrix, chunk + WARPS);
    };
    activations.load(p, matrix, warp);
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
                auto add = [&](int row, int column, float part, float factor) {
                    float& sum = sums[i * SUMS + place_of(row, column)];
                    sum = fmaf(part, factor, ONE_CHUNK || chunk == warp ? 0 : sum);
                };
                activations.multiply(tile(done + i), p, stages + stage * TILE_BYTES, chunk, add);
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
