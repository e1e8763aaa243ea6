// The sum of a value over the whole group, which every invocation must call for.
var<workgroup> terms: array<f32, GROUP>;

fn group_sum(x: f32, item: i32) -> f32 {
    terms[item] = x;
    workgroupBarrier();
    for (var half = GROUP / 2; half > 0; half /= 2) {
        if item < half { terms[item] += terms[item + half]; }
        workgroupBarrier();
    }
    let total = terms[0];
    workgroupBarrier();
    return total;
}
