// As to_f16.wgsl, for a device that was seen to round as IEEE 754 does.
fn two_f16(low: f32, high: f32) -> i32 { return bitcast<i32>(pack2x16float(vec2(rounded(low), rounded(high)))); }
fn to_f16(x: f32) -> i32 { return two_f16(x, 0.0); }
