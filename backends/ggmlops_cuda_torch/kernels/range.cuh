// Activations go to the tensor cores times the power of two that brings the largest just below 2**15.

__device__ inline u32 magnitude_bits(float4 x) {
    return __float_as_uint(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
}

// The same, but NaN is the largest.
__device__ inline u32 largest_bits(float4 x) {
    auto bits = [](float value) { return __float_as_uint(value) & 0x7FFFFFFF; };
    return max(max(bits(x.x), bits(x.y)), max(bits(x.z), bits(x.w)));
}

struct Range {
    u32 exponent;
    __device__ explicit Range(u32 largest) : exponent(max(largest >> 23, 15u)) {}
    __device__ float scaled(float value) const { return value * __uint_as_float(268 - exponent << 23); }
    __device__ u32 narrowed(float first, float second) const { return to_f16x2(scaled(first), scaled(second)); }
    __device__ float restoring() const { return __uint_as_float(exponent - 14 << 23); }
};
