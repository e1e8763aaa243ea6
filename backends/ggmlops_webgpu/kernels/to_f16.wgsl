// `pack2x16float` may round either way. A sum with a float whose last bit is f16's rounds to nearest, and
// that float's low bits hold the exponent already.
fn to_f16(x: f32) -> i32 {
    let size = min(size_of(x), 0x47800000);  // 65,536, which becomes infinity
    // f16 has 13 bits fewer, and its least exponent is 113 in f32's count.
    let carrier = max(size >> 23u, 113) * ((1 << 23u) + (1 << 10u)) + ((13 << 23u) - (113 << 10u));
    let sum = bits_of(float_of(carrier) + float_of(size));
    return select((sum & 0x7FFF) | ((bits_of(x) >> 16u) & 0x8000), 0x7E00, is_nan(x));
}

fn two_f16(low: f32, high: f32) -> i32 { return to_f16(low) | (to_f16(high) << 16u); }
