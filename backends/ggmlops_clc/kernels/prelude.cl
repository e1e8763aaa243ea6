// What every kernel starts with. f16 goes through vload_half, since cl_khr_fp16 is often missing.
#pragma OPENCL FP_CONTRACT OFF

typedef float f32;
typedef half f16;
typedef ushort bf16;
typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;

static inline ushort round_to_bf16(float x) {
    uint bits = as_uint(x);
    return x == x ? (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 : 0x7FC0;
}

// OpenCL's division may miss by 2.5 ulp. Remainders by fma are exact, and show which float is the nearest.
static inline float quotient(float a, float b) {
    float near = a / b;
    if (!isnormal(near)) return near;
    near += fma(-near, b, a) / b;
    float left = fma(-near, b, a);
    float next = as_float(as_int(near) + ((left < 0) == (a < 0) ? 1 : -1));
    return fabs(fma(-next, b, a)) < fabs(left) ? next : near;
}

static inline float from_f16(ushort bits) { return vload_half(0, (private half *)&bits); }

#define load_f32(p, i) ((p)[i])
#define load_f16(p, i) vload_half(0, (p) + (i))
#define load_bf16(p, i) as_float((uint)(p)[i] << 16)
#define load_i8 load_f32
#define load_i16 load_f32
#define load_i32 load_f32
#define load_i64 load_f32

#define store_f32(p, i, x) ((p)[i] = (x))
#define store_f16(p, i, x) vstore_half_rte(x, 0, (p) + (i))
#define store_bf16(p, i, x) ((p)[i] = round_to_bf16(x))
#define store_i8 store_f32
#define store_i16 store_f32
#define store_i32 store_f32
#define store_i64 store_f32

// A kernel takes each tensor as a buffer and a byte offset, since sub-buffers would need alignment.
#define BUFFER(name) global char *restrict name##_buffer, long name##_offset
#define TYPED(type, name) global type *name = (global type *)(name##_buffer + name##_offset)
