// What mmvq and mmq share: how a warp brings 16 rows of blocks to the tensor cores.
//
// Rows go in chunks of 256 elements, which are copied to shared memory as ggml stores them. The order of a sum's
// terms is free, so lane 4g + t decodes whole groups: elements 64t to 64t + 63 of rows g and g + 8,
// with the middle two of every four exchanged.
// The launcher defines Type; ALIGN, of the rows' starts; WHOLE_CHUNKS; IS_BATCHED, IS_ROUTED, HAS_ROWS and IS_CONSTANT.

// As `Product` in weights.py. The steps of `a` are in bytes, and those of `b` in floats.
struct Product {
    const u8* a;
    const u8* second_a;
    const float* b;
    const u32* codebook;
    const int* routes;
    const u8* packed;
    const float* restoring;
    i64 a_steps[2], b_steps[3], route_step, table_steps[2];
    int k, m, n, row_bytes, heads, heads_per_a, images_per_a, first_matrix, matrices, packed_columns;
    // For mmvq: the blocks of a matrix, and of all; the bands that each has, and how many have one more.
    int blocks, all_blocks, bands, longer_blocks;
};

constexpr int CHUNK = 256;
constexpr int CHUNK_BYTES = CHUNK / 32 / Type::SPANS * Type::BYTES;
constexpr int CHUNK_ALIGN = common_power_of_two(ALIGN, CHUNK_BYTES);
// Copies are of whole 16 bytes. An odd number of them puts neighbouring rows in different banks.
constexpr int PIECES = (CHUNK_BYTES + 16 - CHUNK_ALIGN + 15) / 16 | 1;
constexpr int TILE_BYTES = 16 * PIECES * 16;

// One matrix of the result: where its operands start, and which of its columns exist.
struct Matrix {
    int head = 0, image = 0, first = 0, stop;
    i64 a_offset = 0;
    const float* b;

    __device__ Matrix(const Product& p, int number) : stop(p.n), b(p.b) {
        if (!IS_BATCHED) return;
        head = number % p.heads;
        image = number / p.heads;
        a_offset = head / p.heads_per_a * p.a_steps[0] + image / p.images_per_a * p.a_steps[1];
        b += head * p.b_steps[1] + image * p.b_steps[2];
    }

    __device__ void follow_route(const Product& p) {
        const int* route = p.routes + head * p.table_steps[0] + image * p.table_steps[1];
        u32 chosen = route[0] - p.first_matrix;
        bool exists = chosen < p.matrices;
        a_offset = exists ? chosen * p.route_step : 0;
        if (!HAS_ROWS) return;
        first = route[1];
        stop = exists ? route[2] : first;
    }
};

// Of a chunk of one column, lane 4g + t has the four elements from 64t + 4g on, and the four that lie 32 further.
struct Slice {
    float4 early, late;

    __device__ void load(const Product& p, const float* column, int chunk) {
        int at = chunk * CHUNK + threadIdx.x % 4 * 64 + threadIdx.x % 32 / 4 * 4;
        early = at < p.k ? *(const float4*)(column + at) : float4{};
        late = at + 32 < p.k ? *(const float4*)(column + at + 32) : float4{};
    }
};

// The even or the odd two of the elements whose codes are in a word. A code need not move to become an f16: it
// is added to the power of two in whose bits it counts 1.
__device__ inline u32 in_f16(const Group& group, u32 word, int odd) {
    if (Type::IS_F8) return from_f8x2(permute(word, 0, 0x3120) >> 16 * odd);
    constexpr u32 TWICE = 0x10001;
    u32 base = (25 - group.start << 10) * TWICE;
    u32 raised = group.bits == 8 ? permute(word, in_register(0x64), odd ? 0x4341 : 0x4240)
                                 : and_or(word >> 8 * odd, ((1 << group.bits) - 1 << group.start) * TWICE, in_register(base));
    u32 centred = sub_f16x2(raised, base + (Type::ZERO << group.start) * TWICE);
    return fma_f16x2(centred, to_f16x2(group.scale, group.scale), to_f16x2(group.offset, group.offset));
}

// Where this lane's copies of a tile's first chunk start.
struct Pieces {
    static constexpr int COUNT = (PIECES + 1) / 2;
    int at[COUNT];

    __device__ explicit Pieces(const Product& p) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            u32 piece = 32 * i + threadIdx.x % 32;
            at[i] = pinned((piece * (65536 / PIECES + 1) >> 16) * (p.row_bytes - 16 * PIECES) + 16 * piece);
        }
    }
};

// Sixteen rows. Copies never pass the last row that exists, and what stands in for the others is not used.
struct Tile {
    const u8* memory;
    int skew, last_piece, row_bytes;

    __device__ Tile(const Product& p, const u8* a, int row) : row_bytes(p.row_bytes) {
        row = min(row, p.m - 1);
        a += (i64)row * row_bytes;
        skew = ALIGN < 16 ? (size_t)a & 15 : 0;
        memory = a - skew;
        asm("" : "+l"(memory));
        last_piece = skew + min(p.m - 1 - row, 15) * row_bytes + (u32)p.k / 32 / Type::SPANS * Type::BYTES - 1 & ~15;
    }

    __device__ void start_chunk(u8* staged, const Pieces& pieces, int chunk) const {
        u32 lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < Pieces::COUNT; i++) {
            u32 at = min(pieces.at[i] + (skew + chunk * CHUNK_BYTES), last_piece);
            if (i + 1 < Pieces::COUNT || lane < 16)
                start_streaming(staged + 16 * lane, 512 * i, memory + (CHUNK_ALIGN < 16 ? at & ~15 : at));
        }
    }

    // This lane's group `quarter` of its first or its second row. Beyond the row's end it is all 0.
    __device__ Group group(const Product& p, const u8* staged, int chunk, int quarter, int second) const {
        int row = threadIdx.x % 32 / 4 + 8 * second;
        u32 even = threadIdx.x % 4 * 2;  // the first of its two spans
        int at = CHUNK_ALIGN < 16 ? skew + chunk * CHUNK_BYTES + row * row_bytes & 16 - CHUNK_ALIGN : 0;
        Group found = group_in_row<Type, CHUNK_ALIGN>(staged + row * PIECES * 16, at, p.codebook, even, quarter / 2, quarter % 2);
        if (!WHOLE_CHUNKS && chunk * CHUNK + 32 * (even + quarter / 2) >= p.k) {
            found.scale = 0;
            if (Type::HAS_OFFSET) found.offset = 0;
            if (Type::IS_F8) found.codes = {};
        }
        return found;
    }

    // That group of both rows in f16, as the `a` of four `mma`.
    __device__ void decode(u32 (&a)[16], const Product& p, const u8* staged, int chunk, int quarter) const {
#pragma unroll
        for (int second = 0; second < 2; second++) {
            Group found = group(p, staged, chunk, quarter, second);
            // The least scale is that of a block of zeros.
            if (Type::CAN_UNDERFLOW && found.scale < 0x1p-24f && found.scale > 0x1p-128f) found.scale = 0x1p+16f;
#pragma unroll
            for (int k = 0; k < 8; k++) a[2 * k + second] = in_f16(found, found.codes[k / 2], k % 2);
        }
    }
};

// A weight that f16 cannot hold leaves a sum that is not finite: `decode` makes one that is too small overflow
// too. That sum alone is then taken again, in f32.
__device__ __noinline__ float sum_in_f32(const u8* row, const float* column, const u32* codebook, int k) {
    int skew = (size_t)row & 15;
    float total = 0;
#pragma unroll 1
    for (int index = 0; index < k / 16; index++) {
        Group group = group_in_row<Type, ALIGN>(row - skew, skew, codebook, index / 4 * 2, index / 2 % 2, index % 2);
        float part = 0;
#pragma unroll
        for (int i = 0; i < 16; i++) part = fmaf(element<Type>(group, i), column[16 * index + i], part);
        total += part;
    }
    return total;
}

__device__ inline float checked(float sum, const Product& p, const Matrix& matrix, const u8* a, int row, int column) {
    if (fabsf(sum) <= 3.4028235e38f) return sum;
    return sum_in_f32(a + matrix.a_offset + (i64)row * p.row_bytes, matrix.b + column * p.b_steps[0], p.codebook, p.k);
}
