// Activations go to the tensor cores as f16, times the power of two that brings the largest just below 2**15.

__device__ inline u32 magnitude_bits(float4 x) {
    return __float_as_uint(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
}

struct Range {
    u32 exponent;
    __device__ explicit Range(u32 largest_bits) : exponent(max(largest_bits >> 23, 15u)) {}
    __device__ u32 narrowed(float first, float second) const {
        float factor = __uint_as_float(268 - exponent << 23);
        return to_f16x2(first * factor, second * factor);
    }
    __device__ float restoring() const { return __uint_as_float(exponent - 14 << 23); }
};
