// A quantised matrix times many columns, which pack.cu has prepared.
//
// A block does 16 rows for each of its WARPS warps, by COLUMNS columns. A step is 64 terms: each warp decodes
// its weights into registers, while the tensor cores still work on the step before. The columns' terms pass
// through STAGES buffers in shared memory, STEPS steps to each. A cluster of SPLITS blocks shares out the chunks
// of a tile, and then its columns for the epilogue.

constexpr int THREADS = 32 * WARPS;
constexpr int ROWS = 16 * WARPS;
constexpr int STEP_BYTES = 128 * COLUMNS;
constexpr int STAGE_BYTES = STEPS * STEP_BYTES;
constexpr int STAGES_AHEAD = STAGES - 2;
constexpr int WARP_BYTES = (CHUNKS_AHEAD + 1) * TILE_BYTES;
constexpr int SUMS_PITCH = ROWS + 4;  // which puts a warp's sums in different banks
constexpr int WORK_BYTES = SHARED_BYTES - 4 * COLUMNS - 16 * STAGES;
static_assert(STAGES * STAGE_BYTES + WARPS * WARP_BYTES <= WORK_BYTES && 4 * COLUMNS * SUMS_PITCH <= WORK_BYTES);

// The columns' terms on their way. A turn fills one stage, once no warp reads that of two turns ago any more.
struct Terms {
    u8* stages;
    const u8* next;
    i64 pitch;  // from step to step
    int bytes;  // of a step
    u32 turns;

    __device__ u8* stage(u32 turn) const { return stages + turn % STAGES * STAGE_BYTES; }
#if __CUDA_ARCH__ >= 900
    __device__ Barrier& filled(u32 turn) const { return ((Barrier*)(stages + WORK_BYTES))[turn % STAGES]; }
    __device__ Barrier& emptied(u32 turn) const { return (&filled(turn))[STAGES]; }

    __device__ void init() {
        if (threadIdx.x < STAGES) {
            filled(threadIdx.x).init(1);
            emptied(threadIdx.x).init(WARPS);
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
        __syncthreads();
    }
    __device__ void start(u32 turn) {
        if (threadIdx.x == 0 && turn < turns) {
            if (turn >= STAGES) emptied(turn).await(turn / STAGES - 1);
            filled(turn).arrive_and_expect(STEPS * bytes);
            for (int step = 0; step < STEPS; step++, next += pitch)
                filled(turn).start_copy(stage(turn) + step * STEP_BYTES, next, bytes);
        }
        __syncwarp();
    }
    __device__ void begin(u32 turn) { start(turn + STAGES_AHEAD); }
    __device__ void await(u32 turn) { filled(turn).await(turn / STAGES); }
    __device__ void release(u32 turn) { if (threadIdx.x % 32 == 0) emptied(turn).arrive(); }
    __device__ static void commit_weights() { commit_copies(); }
    __device__ static void await_weights() { await_copies<CHUNKS_AHEAD>(); }
#else  // the weights travel in the terms' groups of copies
    static_assert(STEPS == 1 && STAGES_AHEAD <= 4 * CHUNKS_AHEAD);

    __device__ void init() {}
    __device__ void start(u32 turn) {
        if (turn < turns)
#pragma unroll 1
            for (int at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS) start_copy(stage(turn) + at, next + at);
        next += pitch;
        commit_copies();
    }
    __device__ void begin(u32 turn) {
        await_copies<STAGES_AHEAD - 1>();
        __syncthreads();
        start(turn + STAGES_AHEAD);
    }
    __device__ void await(u32) {}
    __device__ void release(u32) {}
    __device__ static void commit_weights() {}
    __device__ static void await_weights() {}
#endif
};

// Leaves at most this step's products running.
__device__ inline void multiply(float (&sums)[COLUMNS / 2], u32 (&a)[16], const u8* stage) {
#if HAS_WGMMA
    // The address, the distance from 8 columns to the next, and a swizzle of 128 bytes.
    u64 descriptor = shared_address(stage) >> 4 & 0x3FFF | 1 << 16 | 64ull << 32 | 1ull << 62;
#pragma unroll
    for (u32& each : a) asm volatile("" : "+r"(each));  // decoded before the fence
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < 4; k++) wgmma(sums, a + 4 * k, descriptor + 2 * k);
    asm volatile("wgmma.commit_group.sync.aligned;\n wgmma.wait_group.sync.aligned 1;" ::: "memory");
#else
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int i = 0; i < COLUMNS / 8; i++) {
            uint4 b = load_matrices(stage + (8 * i + lane % 8) * 128 + (4 * half + lane / 8 ^ lane % 8) * 16);
            mma(sums + 4 * i, a + 8 * half, b.x, b.y);
            mma(sums + 4 * i, a + 8 * half + 4, b.z, b.w);
        }
#endif
}

// Several elements' loads all start before any of their stores.
template <int COUNT, class Element> __device__ inline void in_one_go(Element element) {
    auto store = element(COUNT - 1);
    if constexpr (COUNT > 1) in_one_go<COUNT - 1>(element);
    store();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(Product p, Operands operands) {
    extern __shared__ __align__(1024) u8 shared[];
    int lane = threadIdx.x % 32;
    int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that the lanes agree
    u8* own = shared + STAGES * STAGE_BYTES + warp * WARP_BYTES;
    float* restoring = (float*)(shared + WORK_BYTES + 16 * STAGES);

    // Neighbouring blocks share their weights, so the L2 cache has them for all but the first.
    u32 split = blockIdx.x % SPLITS;
    u32 across = (p.n + 7 * IS_ROUTED + COLUMNS - 1) / COLUMNS;  // a route's first tile starts at a multiple of 8
    u32 bands = (p.m + ROWS - 1) / ROWS;
    u32 band = blockIdx.x / SPLITS / across;
    u32 number = IS_BATCHED ? band / bands : 0;
    int top = (band - number * bands) * ROWS;
    int chunks = (p.k + CHUNK - 1) / CHUNK;
    int first_chunk = chunks * split / SPLITS;
    u32 count = chunks * (split + 1) / SPLITS - first_chunk;

    Matrix matrix(p, number);
    if (IS_ROUTED || !IS_CONSTANT) wait_for_turn();
    if (IS_ROUTED) matrix.follow_route(p);
    int left = (matrix.first & ~7) + (blockIdx.x / SPLITS - band * across) * COLUMNS;
    int columns = min(matrix.stop - left, COLUMNS);
    if (IS_ROUTED && (columns <= 0 || matrix.first >= matrix.stop)) return;

    Pieces pieces(p);
    Tile tile(p, p.a + matrix.a_offset, top + 16 * warp);
    auto weights = [&](u32 chunk) { return own + chunk % (CHUNKS_AHEAD + 1) * TILE_BYTES; };
    auto start_weights = [&](u32 chunk) {
        if (chunk < count) tile.start_chunk(weights(chunk), pieces, first_chunk + chunk);
        Terms::commit_weights();
    };
    i64 packed_matrix = IS_ROUTED ? 0 : number;
    i64 step_bytes = 128ll * (p.packed_columns + 7 & ~7);
    const u8* packed = p.packed + (packed_matrix * chunks + first_chunk) * 4 * step_bytes + 128ll * left;
    Terms terms{shared, packed, step_bytes, 128 * columns, 4 / STEPS * count};
    terms.init();
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS_AHEAD; chunk++) start_weights(chunk);
    if (!IS_ROUTED && IS_CONSTANT) wait_for_turn();
#pragma unroll
    for (int turn = 0; turn < STAGES_AHEAD; turn++) terms.start(turn);
    for (int i = threadIdx.x; i < columns; i += THREADS)
        restoring[i] = p.restoring[packed_matrix * p.n + left + i] * Type::UNIT;

    float sums[COLUMNS / 2] = {};
    u32 chunk = 0;
    do {  // never empty: the assembler does not overlap the products of a loop that might not run
        __syncwarp();
        start_weights(chunk + CHUNKS_AHEAD);
        Terms::await_weights();
        __syncwarp();
        u32 a[2][16];
#pragma unroll
        for (int step = 0; step < 4; step++) {
            u32 turn = 4 / STEPS * chunk + step / STEPS;
            if (step % STEPS == 0) terms.begin(turn);
            // Both halves of a span share their loads. With a wide tile, decoding them together stalls `wgmma`.
            if (STEPS == 1 || step % 2 == 0) tile.decode(a[step % 2], p, weights(chunk), first_chunk + chunk, step);
            if (STEPS > 1 && step % 2 == 0) tile.decode(a[1], p, weights(chunk), first_chunk + chunk, step + 1);
            if (step % STEPS == 0) terms.await(turn);
            multiply(sums, a[step % 2], terms.stage(turn) + step % STEPS * STEP_BYTES);
            if (step % STEPS == 0 && turn) terms.release(turn - 1);
        }
    } while (++chunk < count);
#if HAS_WGMMA
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (float& each : sums) asm volatile("" : "+f"(each));  // read only after the wait
#endif
    __syncthreads();

    // Through shared memory, so that neighbouring threads get neighbouring rows.
    float* laid_out = (float*)shared;
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++)
        laid_out[(i / 4 * 8 + lane % 4 * 2 + i % 2) * SUMS_PITCH + 16 * warp + i / 2 % 2 * 8 + lane / 4] = sums[i];
    sync_cluster<SPLITS>();
    constexpr int SHARE = COLUMNS / SPLITS;
    constexpr int AT_ONCE = SHARE < 32 ? SHARE / 2 : 16;
    int row = top + threadIdx.x % ROWS;
    int stop = row < p.m ? min(SHARE * (int)(split + 1), columns) : 0;
#pragma unroll 1
    for (int first = max(SHARE * (int)split, matrix.first - left) + threadIdx.x / ROWS * AT_ONCE; first < stop; first += 2 * AT_ONCE) {
        auto nearest = [&](int i) { return min(first + i, stop - 1); };  // the last column stands in for the missing
        float totals[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            totals[i] = sum_over_cluster<SPLITS>(laid_out + nearest(i) * SUMS_PITCH + row - top) * restoring[nearest(i)];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) totals[i] = checked(totals[i], p, matrix, p.a, row, left + nearest(i));
        in_one_go<AT_ONCE>(
            [&](int i) { return epilogue(operands, totals[i], 0, row, left + nearest(i), matrix.head, matrix.image); });
    }
    if (SPLITS > 1) sync_cluster<SPLITS>();  // a block's shared memory goes when it ends
}
