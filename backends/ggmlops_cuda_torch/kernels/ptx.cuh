// The instructions that CUDA C has no word for without a toolkit's headers. Where a GPU lacks one, a slower
// equivalent stands in. A u32 holds two f16, the first in its lower half.

__device__ inline float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

__device__ inline u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline float from_bf16(u32 bits) { return __uint_as_float(bits << 16); }

__device__ inline u16 to_bf16(float value) {
    u32 bits = __float_as_uint(value);
    return value == value ? bits + 0x7FFF + (bits >> 16 & 1) >> 16 : 0x7FC0;
}

__device__ inline u32 to_f16x2(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
#else
    return to_f16(first) | (u32)to_f16(second) << 16;
#endif
}

// The lower two bytes are f8_e4m3.
__device__ inline u32 from_f8x2(u32 bytes) {
    u32 pair;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)bytes));
#else
    u32 raised = (bytes & 255) << 8 | (bytes & 0xFF00) << 16;
    u32 size = raised & 0x7F007F00;
    u32 is_nan = size + 0x01000100 & 0x80008000;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(raised & 0x80008000 | (size | is_nan) >> 1), "r"(0x5C005C00));
#endif
    return pair;
}

__device__ inline u32 sub_f16x2(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

__device__ inline u32 fma_f16x2(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// A value that the compiler must keep, and not work out again where it is used.
__device__ inline u32 pinned(u32 value) {
    asm("" : "+r"(value));
    return value;
}

// Four of the eight bytes, each picked by a nibble. From 8 on it picks eight copies of the byte's highest bit.
__device__ inline u32 permute(u32 low, u32 high, u32 nibbles) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(nibbles));
    return picked;
}

// In one instruction. The compiler takes two if both masks are constants.
__device__ inline u32 and_or(u32 word, u32 kept, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(kept), "r"(set));
    return word;
}

// A constant that the assembler takes for a variable. It would otherwise load it again before each use.
__device__ inline u32 in_register(u32 constant) { return constant + threadIdx.y; }

__device__ inline u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
    return value;
#endif
}

// Over each LANES neighbours.
template <int LANES> __device__ inline float sum_over_lanes(float value) {
    for (int step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

__device__ inline u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// Copies of 16 bytes to shared memory, which a thread commits in groups and awaits oldest first.
__device__ inline void start_copy(u8* to, const u8* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
    *(uint4*)to = *(const uint4*)from;
#endif
}

// For what is read once. It must not push the activations, and the kernels' own code, out of the L2 cache.
// CUDA 13's assembler makes an illegal instruction of it if it can take a uniform part out of the address `to`.
__device__ inline void start_streaming(u8* to, int offset, const u8* from) {
#if __CUDA_ARCH__ >= 800
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                 ::"r"((shared_address(to) ^ in_register(0)) + offset), "l"(from), "l"(policy) : "memory");
#else
    start_copy(to + offset, from);
#endif
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> __device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// From Hopper on a kernel starts while the one before it runs, and must touch no memory until this.
__device__ inline void wait_for_turn() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// sums[16 rows, 8 columns] += a[16 rows, 16 terms] * b[16 terms, 8 columns]. Lane 4g + t has four terms, the
// same in both operands: of rows g and g + 8 in `a`, in turns, and of column g in `b`. It gets the sums of
// those rows with columns 2t and 2t + 1.
__device__ inline void mma(float* sums, const u32* a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    for (int k = 0; k < 2; k++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
#endif
}

// The same for 32 terms in bytes, unsigned in `a` and signed in `b`. A lane has eight, four to a word.
__device__ inline void mma(int* sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    u32 a[] = {a0, a1, a2, a3};
    for (int k = 0; k < 4; k++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(sums[k % 2 * 2]), "+r"(sums[k % 2 * 2 + 1]) : "r"(a[k]), "r"(k / 2 ? b1 : b0));
#endif
}

// Four matrices of 8 by 8 f16, as `mma` takes `b`. Each lane names one row of one matrix.
__device__ inline uint4 load_matrices(const u8* row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(shared_address(row)) : "memory");
    return m;
}

// A barrier in shared memory, whose phase ends when all its arrivals, and the bytes that it expects, have come.
// These came with Hopper.
struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    __device__ void arrive_and_expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    __device__ void start_copy(u8* to, const u8* from, int bytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
                     ::"r"(shared_address(this)), "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
    }
    __device__ void await(u32 phase) {
        asm volatile("{.reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1; @!over bra again;}"
                     ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
    }
};

// The blocks of a cluster can read each other's shared memory. They came with Hopper.
template <int SIZE> __device__ inline void sync_cluster() {
    if constexpr (SIZE > 1)
        asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
    else
        __syncthreads();
}

template <int SIZE> __device__ inline float sum_over_cluster(const float* place) {
    if constexpr (SIZE == 1) return *place;
    float total = 0;
    if constexpr (SIZE > 1)
        for (int block = 0; block < SIZE; block++) {
            float part;
            asm volatile("{.reg .u32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.f32 %0, [at];}"
                         : "=f"(part) : "r"(shared_address(place)), "r"(block));
            total += part;
        }
    return total;
}
