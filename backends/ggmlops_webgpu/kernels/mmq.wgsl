// A group sums a tile of 64 rows of `a` by 64 of `b`. It stages 16 terms of each at a time, as f32, and each of
// its 16 x 16 invocations has 4 x 4 sums. An invocation stages four neighbouring terms, which share a scale.

var<workgroup> of_a: array<array<f32, 65>, 16>;  // one longer, which spreads a column over the banks
var<workgroup> of_b: array<array<f32, 65>, 16>;

@compute @workgroup_size(256)
fn run(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) invocation: u32) {
    let group = i32(place.x + place.y * ACROSS);
    if group >= groups() { return; }
    let across = (rows() + 63) / 64;
    let down = (columns() + 63) / 64;
    let matrix = group / (across * down);
    let i2 = matrix % count();
    let i3 = matrix / count();
    let left = group % across * 64;
    let top = group / across % down * 64 + first_column(i2, i3);
    let stop = end_of_columns(i2, i3);
    let line = i32(invocation) / 4;
    let first_term = i32(invocation) % 4 * 4;
    let x = i32(invocation) % 16;
    let y = i32(invocation) / 16;

    var earlier = mat4x4<f32>();
    var sums = mat4x4<f32>();
    let terms = select(0, depth(), top < stop);
    for (var start = 0; start < terms; start += 16) {
        for (var term = first_term; term < first_term + 4; term++) {
            var weight = 0.0;
            var value = 0.0;
            if (start + term < terms) & (left + line < rows()) { weight = from_a(start + term, left + line, i2, i3); }
            if (start + term < terms) & (top + line < stop) { value = from_b(start + term, top + line, i2, i3); }
            of_a[term][line] = weight;
            of_b[term][line] = value;
        }
        workgroupBarrier();
        for (var k = 0; k < 16; k++) {
            let weights = vec4(of_a[k][x], of_a[k][x + 16], of_a[k][x + 32], of_a[k][x + 48]);
            sums += mat4x4(weights * of_b[k][y], weights * of_b[k][y + 16], weights * of_b[k][y + 32], weights * of_b[k][y + 48]);
        }
        workgroupBarrier();
        if start % RUN == 0 {
            earlier += sums;
            sums = mat4x4<f32>();
        }
    }
    sums += earlier;
    for (var cell = 0; cell < 16; cell++) {
        let m = left + x + cell % 4 * 16;
        let n = top + y + cell / 4 * 16;
        if (m < rows()) & (n < stop) { put(m, n, i2, i3, sums[cell / 4][cell % 4]); }
    }
}
