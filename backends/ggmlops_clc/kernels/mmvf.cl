// MatMul where `b` has few rows and all rows are packed: a team of items reads each row of `a` in place.
// A team makes one element of the result. Its items take eight terms each, in turns, and then add up their sums.

#define TEAM (GROUP < 32 ? GROUP : 32)
#if IS_ALIGNED  // NVIDIA's compiler splits a vload into its elements
#define load8_f32(p) (float8)(((global float4 *)(p))[0], ((global float4 *)(p))[1])
#define load8_f16(p) widened(*(global uint4 *)(p))
#define load8_bf16(p) as_float8(convert_uint8(as_ushort8(*(global uint4 *)(p))) << 16)
static inline float8 widened(uint4 bits) { return vload_half8(0, (private half *)&bits); }
#else
#define load8_f32(p) vload8(0, p)
#define load8_f16(p) vload_half8(0, p)
#define load8_bf16(p) as_float8(convert_uint8(vload8(0, p)) << 16)
#endif

KERNEL void run(PARAMETERS) {
    SHARED float partial[GROUP];
    long output = get_group_id(0) * (GROUP / TEAM) + ITEM / TEAM;
    long rest = min(output, outputs - 1);  // a spare team must still meet the others
    long row = digit(&rest, n), column = digit(&rest, m), i2 = digit(&rest, count);
    MATRIX(dst, i2, rest);
    MATRIX(a, i2, rest);
    MATRIX(b, i2, rest);
    FOLLOW_ROUTE(i2 + count * rest);  // with one row
    a += column * a_stride1;
    b += row * b_stride1;

    float8 sums = 0;
    for (long first = 0; first < k; first += RUN * TEAM * 8) {
        float8 recent = 0;
        long last = min(k, first + RUN * TEAM * 8);
#pragma unroll 4
        for (long at = first + ITEM % TEAM * 8; at + 8 <= last; at += TEAM * 8)
            recent += JOIN(load8_, a_type)(a + at) * JOIN(load8_, b_type)(b + at);
        sums += recent;
    }
    float total = dot(sums.lo + sums.hi, (float4)1);
    for (long at = (k & -8) + ITEM % TEAM; at < k; at += TEAM) total += a_load(a, at) * b_load(b, at);
    partial[ITEM] = total;
    MEET();
    if (ITEM % TEAM == 0 && output < outputs && start < stop) {
        for (int other = 1; other < TEAM; other++) total += partial[ITEM + other];
        dst[column * dst_stride0 + row * dst_stride1] = total;
    }
}
