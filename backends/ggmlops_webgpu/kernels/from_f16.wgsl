// The lowest 16 bits as a float. Without hardware for f16, `unpack2x16float` may lose subnormals.
fn from_f16(half: i32) -> f32 {
    let size = half & 0x7FFF;
    let normal = (size << 13u) + select(112 << 23u, 224 << 23u, size >= 0x7C00);
    return float_of(select(normal, bits_of(f32(size) * 0x1p-24f), size < 0x400) | ((half & 0x8000) << 16u));
}
