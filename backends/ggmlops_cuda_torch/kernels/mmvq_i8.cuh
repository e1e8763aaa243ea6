// mmvq's activations as integers: a chunk of one column, in a warp's registers. The weights' codes then go to the
// tensor cores as they are, and only their sums are scaled.
//
// Each element is 31 bits, counted from the chunk's largest, in four signed digits of 8. The spare columns of an
// `mma` keep the groups apart: columns 2t and 2t + 1 have two digits of lane t's terms, and 0 for the others'.
// So each lane gets the sums of just the groups that it decoded.

constexpr int PASSAGE_BYTES = 4 * CHUNK;
constexpr int QUARTERS = Type::SHARING / 16;  // that have one scale

struct Activations {
    Slice loaded;
    uint4 terms[2][4];             // the upper two digits, and the lower two
    int totals[2][4 / QUARTERS];   // of each group's elements, likewise
    float restoring;

    __device__ static float joined(int upper, int lower) { return fmaf(lower, 0x1p-16f, upper); }

    __device__ void load(const Product& p, const Matrix& matrix, int chunk) { loaded.load(p, matrix.b, chunk); }

    __device__ void take(const Product&, const Matrix&, int, u8* passage) {
        int lane = threadIdx.x % 32;
        u32 largest = warp_max(max(largest_bits(loaded.early), largest_bits(loaded.late)));
        Range range(largest);
        restoring = largest < 0x7F800000 ? 2 * range.restoring() : __uint_as_float(0x7FC00000);
        auto digits = [&](float value) { return __float2int_rn(range.scaled(value) * 0x1p15f) + 0x808080 ^ 0x808080; };
#pragma unroll
        for (int late = 0; late < 2; late++) {
            float4 four = late ? loaded.late : loaded.early;
            u32* to = (u32*)passage + lane % 4 * 16 + 8 * late + lane / 4;
#pragma unroll
            for (int upper = 0; upper < 2; upper++) {
                u32 first = permute(digits(four.x), digits(four.y), upper ? 0x6273 : 0x4051);
                u32 second = permute(digits(four.z), digits(four.w), upper ? 0x6273 : 0x4051);
                to[128 - 128 * upper] = permute(first, second, 0x5410);
                to[192 - 128 * upper] = permute(first, second, 0x7632);
            }
        }
        __syncwarp();
        const uint4* own = (const uint4*)passage + lane / 4 % 2 * 16 + lane % 4 * 4;
        Words<4> ones{{ONES, ONES, ONES, ONES}};
#pragma unroll
        for (int part = 0; part < 2; part++)
#pragma unroll
            for (int group = 0; group < 4 / QUARTERS; group++) {
                int sums[4] = {};
#pragma unroll
                for (int quarter = group * QUARTERS; quarter < (group + 1) * QUARTERS; quarter++) {
                    terms[part][quarter] = lane / 8 == lane % 4 ? own[32 * part + quarter] : uint4{};
                    add_products(sums, ones, ones, terms[part][quarter]);
                }
                totals[part][group] = 256 * sums[0] + sums[1];
            }
        __syncwarp();
    }

    __device__ static void add_products(int (&sums)[4], Words<4> first_row, Words<4> second_row, uint4 b) {
        mma(sums, first_row[0], second_row[0], first_row[1], second_row[1], b.x, b.y);
        mma(sums, first_row[2], second_row[2], first_row[3], second_row[3], b.z, b.w);
    }

    // Calls `add(row, column, sum, factor)` for each of the tile's sums, in one lane.
    template <class Add> __device__ void multiply(const Tile& tile, const Product& p, const u8* staged, int chunk, Add add) const {
        int lane = threadIdx.x % 32;
        float rows[2] = {};
#pragma unroll
        for (int group = 0; group < 4 / QUARTERS; group++) {
            int sums[2][4] = {};
            Group first[2];
#pragma unroll
            for (int i = 0; i < QUARTERS; i++) {
                Words<4> codes[2];
#pragma unroll
                for (int row = 0; row < 2; row++) {
                    Group each = tile.group(p, staged, chunk, group * QUARTERS + i, row);
                    if (i == 0) first[row] = each;
                    codes[row] = each.bytes(first[row].start);
                }
#pragma unroll
                for (int part = 0; part < 2; part++) add_products(sums[part], codes[0], codes[1], terms[part][group * QUARTERS + i]);
            }
#pragma unroll
            for (int row = 0; row < 2; row++) {
                int start = first[row].start;
                auto centred = [&](int part) {
                    return 256 * sums[part][2 * row] + sums[part][2 * row + 1] - (Type::ZERO << start) * totals[part][group];
                };
                rows[row] = fmaf(joined(centred(0), centred(1)), first[row].scale * (1.0f / (1 << start)), rows[row]);
                if (Type::HAS_OFFSET) rows[row] = fmaf(joined(totals[0][group], totals[1][group]), first[row].offset, rows[row]);
            }
        }
        float sum = (lane % 2 ? rows[1] : rows[0]) + __shfl_xor_sync(~0u, lane % 2 ? rows[0] : rows[1], 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        if (lane % 4 < 2) add(lane % 2 * 8 + lane / 4, 0, sum, restoring);
    }
};
