// What every kernel starts with. WGSL's compilers may assume that no float is NaN, infinite or subnormal, so
// whatever must tell them apart looks at the bits.

fn bits_of(x: f32) -> i32 { return bitcast<i32>(x); }
fn float_of(bits: i32) -> f32 { return bitcast<f32>(bits); }  // as a call, since a constant must be finite
fn size_of(x: f32) -> i32 { return bits_of(x) & 0x7FFFFFFF; }
fn is_nan(x: f32) -> bool { return size_of(x) > 0x7F800000; }
fn rank_of(x: f32) -> i32 { return select(size_of(x), -size_of(x), bits_of(x) < 0); }
fn is_less(a: f32, b: f32) -> bool { return (rank_of(a) < rank_of(b)) & !is_nan(a) & !is_nan(b); }
fn is_at_most(a: f32, b: f32) -> bool { return (rank_of(a) <= rank_of(b)) & !is_nan(a) & !is_nan(b); }
fn is_equal(a: f32, b: f32) -> bool { return (rank_of(a) == rank_of(b)) & !is_nan(a); }
fn larger(a: f32, b: f32) -> f32 { return select(b, a, is_nan(a) | is_less(b, a)); }
fn negated(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u); }
fn plus_zero(x: f32) -> f32 { return float_of(select(bits_of(x), 0, size_of(x) == 0)); }  // which loses its sign

// A compiler may also fuse and reorder arithmetic, but not across this: it cannot know that the number is 0.
fn rounded(x: f32) -> f32 { return float_of(bits_of(x) | numbers[0][0]); }

// WGSL's fma may round the product. Those of the factors' halves are exact, and so are these sums.
fn cancelling_fma(a: f32, b: f32, c: f32) -> f32 {
    let a1 = float_of(bits_of(a) & -0x1000);
    let b1 = float_of(bits_of(b) & -0x1000);
    let a0 = rounded(a - a1);
    let b0 = rounded(b - b1);
    return rounded(rounded(rounded(a1 * b1 + c) + a1 * b0) + a0 * b1) + a0 * b0;
}

// The 32 bits from `shift` on.
fn funnel(low: i32, high: i32, shift: u32) -> i32 {
    return bitcast<i32>(bitcast<u32>(low) >> shift) + high * (2 << (31u - shift));
}

// In the upper half. Ties go to even.
fn with_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits + select(0x7FFFu, 0x8000u, (bits & 0x10000u) != 0u), 0x7FC00000u, bits * 2u > 0xFF000000u);
}

fn to_bf16(x: f32) -> i32 { return i32(with_bf16(x) >> 16u); }
fn two_bf16(low: f32, high: f32) -> i32 { return to_bf16(low) | bitcast<i32>(with_bf16(high) & 0xFFFF0000u); }

// An index of 64 bits that does not fit 32 is out of range in any case.
fn narrowed(low: i32, high: i32) -> i32 { return select((high >> 31u) ^ 0x7FFFFFFF, low, high == (low >> 31u)); }

fn is_ordinary(x: f32) -> bool { return (size_of(x) >= 0x800000) & (size_of(x) < 0x7F800000); }

// WGSL's division may miss by 2.5 ulp, and its fma need not be fused. The remainder is exact in integers.
fn quotient(a: f32, b: f32) -> f32 {
    let near = a / b;
    if !(is_ordinary(a) & is_ordinary(b) & is_ordinary(near)) { return near; }
    let divisor = (bits_of(b) & 0x7FFFFF) | 0x800000;
    var dividend = (bits_of(a) & 0x7FFFFF) | 0x800000;
    let is_under = dividend < divisor;
    dividend <<= u32(is_under);
    let exponent = ((size_of(a) >> 23u) - (size_of(b) >> 23u) + 126 - i32(is_under)) << 23u;
    var left = (dividend << 23u) - (size_of(near) - exponent) * divisor;  // it is small, so the overflows cancel
    let ulps = bits_of(f32(left) / f32(divisor) + 0x1.8p23f) - 0x4B400000;
    left -= ulps * divisor;
    return float_of(bits_of(near) + ulps + i32(2 * left > divisor) - i32(2 * left < -divisor));
}

fn fabs_of(x: f32) -> f32 { return float_of(size_of(x)); }

fn floor_of(x: f32) -> f32 {
    return select(select(floor(x), -1.0, is_less(x, 0.0) & is_less(-1.0, x)), x, size_of(x) >= 0x4B000000);
}

// A subnormal times 2**149, which is an integer.
fn lifted(x: f32) -> f32 { return f32(size_of(x)); }

// A small whole number times a power of two, which may be subnormal.
fn times_tiny(level: f32, scale: f32) -> f32 {
    if bits_of(scale) >= 0x800000 { return rounded(level * scale); }
    let units = fabs_of(level) * lifted(scale);
    let size = select(bits_of(units) - (149 << 23u), i32(units), units < 0x1p23f);
    return float_of(size | (bits_of(level) ^ size_of(level)));
}

fn sqrt_of(x: f32) -> f32 {
    let root = select(sqrt(x), sqrt(2.0 * lifted(x)) * 0x1p-75f, size_of(x) < 0x800000);
    return select(select(root, x, (size_of(x) == 0) | (size_of(x) >= 0x7F800000)), float_of(0x7FC00000), is_less(x, 0.0));
}

fn exp_of(x: f32) -> f32 {
    let ends = select(0.0, float_of(0x7F800000), bits_of(x) > 0);
    return select(select(exp(x), ends, size_of(x) > 0x42D00000), x, is_nan(x));  // beyond 104
}

// WGSL's has only an absolute accuracy near 1.
fn log_of(x: f32) -> f32 {
    let is_small = size_of(x) < 0x800000;
    let bits = select(size_of(x), bits_of(lifted(x)), is_small);
    let exponent = (bits - 0x3F3504F3) >> 23u;
    let near_one = float_of(bits - (exponent << 23u));
    let s = (near_one - 1.0) / (near_one + 1.0);
    let t = s * s;
    let series = s * (2.0 + t * (2.0 / 3.0 + t * (0.4 + t * (2.0 / 7.0 + t * (2.0 / 9.0)))));
    var result = f32(exponent - 149 * i32(is_small)) * 0.6931472 + series;
    result = select(select(result, x, size_of(x) >= 0x7F800000), float_of(-0x800000), size_of(x) == 0);
    return select(result, float_of(0x7FC00000), is_less(x, 0.0));
}

// The bits of 1 / (2 pi), after a word of zeros.
var<private> TURNS: array<u32, 8> = array(0u, 0x28BE60DBu, 0x9391054Au, 0x7F09D5F4u, 0x7D4D3770u, 0x36D8A566u, 0x4F10E410u, 0x7F9458EAu);

fn turn_bits(start: u32) -> u32 {
    return (TURNS[start / 32u] << (start % 32u)) | ((TURNS[start / 32u + 1u] >> 1u) >> (31u - start % 32u));
}

// The upper word of a product, for an `a` of 24 bits.
fn upper_word(a: u32, b: u32) -> u32 {
    let middle = (a & 0xFFFFu) * (b >> 16u) + (((a & 0xFFFFu) * (b & 0xFFFFu)) >> 16u);
    return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((middle & 0xFFFFu) + (a >> 16u) * (b & 0xFFFFu)) >> 16u);
}

// The sine of |x| plus some quarter turns. WGSL's is exact only near zero, so whole turns drop out in integers.
fn sine_after(x: f32, quarters: u32) -> f32 {
    var angle = fabs_of(x);
    var quarter = quarters;
    if size_of(x) > 0x3F400000 {
        let digits = u32((size_of(x) & 0x7FFFFF) | 0x800000);
        let start = u32((size_of(x) >> 23u) - 118);
        let carried = upper_word(digits, turn_bits(start + 64u));
        let low = digits * turn_bits(start + 32u) + carried;
        let high = digits * turn_bits(start) + upper_word(digits, turn_bits(start + 32u)) + u32(low < carried);
        let nearest = (high + 0x20000000u) >> 30u;
        let rest = f32(bitcast<i32>(high - (nearest << 30u))) + f32(low) * 0x1p-32f;
        angle = rest * (6.283185307179586 * 0x1p-32f);
        quarter += nearest;
    }
    let t = angle * angle;
    let sine = angle + angle * t * (-1.0 / 6.0 + t * (1.0 / 120.0 + t * (-1.0 / 5040.0 + t / 362880.0)));
    let cosine = 1.0 + t * (-0.5 + t * (1.0 / 24.0 + t * (-1.0 / 720.0 + t / 40320.0)));
    let size = select(sine, cosine, (quarter & 1u) != 0u);
    return select(select(size, -size, (quarter & 2u) != 0u), float_of(0x7FC00000), size_of(x) >= 0x7F800000);
}

fn sin_of(x: f32) -> f32 { return sine_after(x, select(0u, 2u, bits_of(x) < 0)); }
fn cos_of(x: f32) -> f32 { return sine_after(x, 1u); }
