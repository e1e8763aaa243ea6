// A block takes a PIECE of a row, and keeps the entries that go first: by key, and among equals by index.
//
// If IS_ORDERED it sorts them in a bitonic network, with four neighbours to a thread. Otherwise it finds the last
// one that stays, byte by byte, and writes those up to it in any order.

// As `_Pieces` in sort.py. With no `indices`, they are the positions.
struct Pieces {
    int* kept_indices;
    int* kept_keys;
    const int* indices;
    int count, kept, all_kept, height, depth;
};

constexpr int EACH = PIECE / THREADS;
constexpr u32 SIGN = 0x80000000;  // keys are compared without one

#if IS_ORDERED
__device__ inline void sort(u64 (&entries)[EACH]) {
    __shared__ u64 passage[EACH][THREADS];
#pragma unroll
    for (int run = 2; run <= PIECE; run *= 2)
#pragma unroll
        for (int distance = run / 2; distance; distance /= 2) {
            int apart = distance / EACH;  // in threads
            u64 others[EACH];
            if (apart >= 32) {
                __syncthreads();
                for (int i = 0; i < EACH; i++) passage[i][threadIdx.x] = entries[i];
                __syncthreads();
            }
#pragma unroll
            for (int i = 0; i < EACH; i++)
                others[i] = apart >= 32 ? passage[i][threadIdx.x ^ apart]
                            : apart     ? __shfl_xor_sync(~0u, entries[i], apart)
                                        : entries[(i ^ distance) % EACH];
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                int at = threadIdx.x * EACH + i;
                bool wants_less = !(at & distance) == !(at & run);
                if (others[i] < entries[i] == wants_less) entries[i] = others[i];
            }
        }
}
#endif

// The `rank`-th least number, from 1 on. `rank` becomes its rank among its `equals`.
struct Ranked {
    u32 number;
    int rank, equals;
};

// `for_each` calls a function with each of this thread's numbers. Each warp reads the counts for itself.
template <class ForEach> __device__ Ranked ranked(int rank, ForEach for_each) {
    __shared__ __align__(16) int counts[4][256];
    int lane = threadIdx.x % 32;
    for (int i = threadIdx.x; i < 4 * 256; i += THREADS) counts[i / 256][i % 256] = 0;
    __syncthreads();
    Ranked found{0, rank, 0};
#pragma unroll 1
    for (int byte = 3; byte >= 0; byte--) {
        u32 known = ~255u << 8 * byte;
        for_each([&](u32 number) {
            if ((number & known) == found.number) atomicAdd(&counts[byte][number >> 8 * byte & 255], 1);
        });
        __syncthreads();
        int own[8], total = 0;
        for (int i = 0; i < 8; i++) total += own[i] = counts[byte][8 * lane + i];
        int through = total;
        for (int step = 1; step < 32; step *= 2)
            if (int earlier = __shfl_up_sync(~0u, through, step); lane >= step) through += earlier;
        int left = found.rank - (through - total), digit = 8 * lane, equals = own[0];
        for (int i = 1; i < 8; i++)
            if (left > equals) left -= equals, digit++, equals = own[i];
        int holder = __ffs(__ballot_sync(~0u, through >= found.rank)) - 1;
        auto held = [&](int value) { return __shfl_sync(~0u, value, holder); };
        found = {found.number | (u32)held(digit) << 8 * byte, held(left), held(equals)};
    }
    return found;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(Pieces p, Operands operands) {
    int pieces = (p.count - 1) / PIECE + 1;
    int piece = blockIdx.x % pieces, row = blockIdx.x / pieces;
    int length = min(p.count - piece * PIECE, PIECE);
    int kept = min(p.kept, length);
    auto exists = [&](int i) { return i * THREADS + (int)threadIdx.x < length; };
    auto position = [&](int i) { return piece * PIECE + min(i * THREADS + (int)threadIdx.x, length - 1); };
    auto index = [&](int i) -> u32 { return p.indices ? p.indices[(i64)row * p.count + position(i)] : position(i); };
    auto keep = [&](int place, u32 key, u32 index) {
        i64 at = (i64)row * p.all_kept + piece * p.kept + place;
        p.kept_indices[at] = index;
        if (p.kept_keys) p.kept_keys[at] = key ^ SIGN;
    };
    wait_for_turn();
    u32 keys[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        u32 key = value(operands, position(i), 0, row % p.height, row / p.height % p.depth, row / p.height / p.depth);
        keys[i] = exists(i) ? key ^ SIGN : ~0u;  // which is after every key
    }

#if IS_ORDERED
    u64 entries[EACH];
    for (int i = 0; i < EACH; i++) entries[i] = (u64)keys[i] << 32 | index(i);
    sort(entries);
    for (int i = 0; i < EACH; i++)
        if (int place = threadIdx.x * EACH + i; place < kept) keep(place, entries[i] >> 32, entries[i]);
#else
    __shared__ int taken;
    if (threadIdx.x == 0) taken = 0;
    Ranked last = ranked(kept, [&](auto count) {
#pragma unroll
        for (int i = 0; i < EACH; i++) count(keys[i]);
    });
    u32 ties = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        ties |= (keys[i] == last.number) << i;
        if (keys[i] < last.number) keep(atomicAdd(&taken, 1), keys[i], index(pinned(i)));
    }
    auto for_each_tie = [&](auto visit) {
        for (u32 left = ties; left; left &= left - 1) visit(index(__ffs(left) - 1));
    };
    u32 last_index = last.rank < last.equals ? ranked(last.rank, for_each_tie).number : ~0u;
    for_each_tie([&](u32 index) {
        if (index <= last_index) keep(atomicAdd(&taken, 1), last.number, index);
    });
#endif
}
