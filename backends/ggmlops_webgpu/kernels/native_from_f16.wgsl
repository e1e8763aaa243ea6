// As from_f16.wgsl, for an adapter that has the type.
fn from_f16(half: i32) -> f32 { return unpack2x16float(bitcast<u32>(half)).x; }
