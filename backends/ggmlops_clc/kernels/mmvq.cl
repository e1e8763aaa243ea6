// A quantised matrix times a column, on a GPU. A team of items takes ROWS rows through the column, and each
// item has eight elements of a block: four at `early`, and four at APART after them.

#define HELPER static inline __attribute__((always_inline))
#define EACH_ROW(row) _Pragma("unroll") for (int row = 0; row < ROWS; row++)
#define SUM(x) ((x).s0 + (x).s1 + (x).s2 + (x).s3)
#define HALF(place) vload_half(0, (global half *)(place))
#define NIBBLES 0x0F0F0F0F

HELPER uint word(global ushort *place) { return place[0] | (uint)place[1] << 16; }

// The bytes, each less `zero`, times x. A byte in the low bits of 2^23 needs no conversion, which is slow.
HELPER float plus(float total, uint bytes, float zero, float4 x) {
    float4 codes = as_float4(convert_uint4(as_uchar4(bytes)) | 0x4B000000) - (0x1p23f + zero);
    return fma(codes.s0, x.s0, fma(codes.s1, x.s1, fma(codes.s2, x.s2, fma(codes.s3, x.s3, total))));
}

HELPER float q8_0(global ushort *block, int lane, float4 x, float4 y) {
    uint early = word(block + 1 + 2 * lane) ^ 0x80808080, late = word(block + 9 + 2 * lane) ^ 0x80808080;
    return plus(plus(0, early, 128, x), late, 128, y) * HALF(block);
}

HELPER float q4_0(global ushort *block, int lane, float4 x, float4 y) {
    uint codes = word(block + 1 + 2 * lane);
    return plus(plus(0, codes & NIBBLES, 8, x), codes >> 4 & NIBBLES, 8, y) * HALF(block);
}

// Each of four bits, as the fifth bit of a byte.
HELPER uint fifth_bits(uint bits) { return (bits & 15) * 0x02040810 & 0x10101010; }

HELPER float q5_0(global ushort *block, int lane, float4 x, float4 y) {
    uint codes = word(block + 3 + 2 * lane), high = word(block + 1) >> 4 * lane;
    uint early = (codes & NIBBLES) | fifth_bits(high), late = (codes >> 4 & NIBBLES) | fifth_bits(high >> 16);
    return plus(plus(0, early, 16, x), late, 16, y) * HALF(block);
}

HELPER float q4_K(global ushort *block, int lane, float4 x, float4 y) {
    uint4 head = *(global uint4 *)block;
    uint codes = ((global uint *)block)[4 + lane], scales, mins;
    uint3 packed = head.s123 >> (uint)(lane & 8) * 2;
    scales = lane < 16 ? packed.s0 : (packed.s2 & 0x0F0F) | (packed.s0 >> 2 & 0x3030);
    mins = lane < 16 ? packed.s1 : (packed.s2 >> 4 & 0x0F0F) | (packed.s1 >> 2 & 0x3030);
    float early = plus(0, codes & NIBBLES, 0, x), late = plus(0, codes >> 4 & NIBBLES, 0, y);
    float scaled = plus(0, scales & 0x3F3F, 0, (float4)(early, late, 0, 0));
    float lowered = plus(0, mins & 0x3F3F, 0, (float4)(SUM(x), SUM(y), 0, 0));
    float2 factors = vload_half2(0, (private half *)&head);
    return fma(scaled, factors.s0, -lowered * factors.s1);
}

HELPER float q6_K(global ushort *block, int lane, float4 x, float4 y) {
    uint low = word(block + 2 * lane), high = word(block + 64 + lane / 16 * 16 + lane % 8 * 2) >> (lane & 8) / 4;
    global char *scales = (global char *)(block + 96) + lane / 16 * 8 + lane % 16 / 4;
    float early = plus(0, (low & NIBBLES) | (high << 4 & 0x30303030), 32, x);
    float late = plus(0, (low >> 4 & NIBBLES) | (high & 0x30303030), 32, y);
    return fma(early, (float)scales[0], late * scales[4]) * HALF(block + 104);
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(PARAMETERS) {
    local float partial[ROWS][GROUP];
    TYPED(f32, dst);
    TYPED(ushort, a);
    TYPED(f32, b);
    int item = get_local_id(0), member = item % TEAM, lane = member % LANES;
    long first = (get_group_id(0) / n * (GROUP / TEAM) + item / TEAM) * ROWS, column = get_group_id(0) % n;
    b += column * b_step + lane * 4 / APART * 2 * APART + lane * 4 % APART;

    float totals[ROWS] = {0};
#pragma unroll 4
    for (int block = member / LANES; block < (int)blocks; block += TEAM / LANES) {
        global float4 *early = (global float4 *)(b + block * LANES * 8);
        float4 x = early[0], y = early[APART / 4];
        // Rows past the end repeat the last.
        EACH_ROW(row) totals[row] += DOT(a + min(first + row, m - 1) * a_step + block * WORDS, lane, x, y);
    }
    EACH_ROW(row) partial[row][item] = totals[row];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < ROWS && first + member < m) {
        float total = 0;
        for (int other = 0; other < TEAM; other++) total += partial[member][item - member + other];
        dst[column * m + first + member] = total;
    }
}
