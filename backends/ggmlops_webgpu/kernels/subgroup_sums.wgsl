// As sums.wgsl. WGSL does not say which invocations make up a subgroup, so each one's first takes a slot by its
// own number, and the others leave 0.
var<workgroup> terms: array<f32, GROUP>;

fn group_sum(x: f32, item: i32) -> f32 {
    let part = subgroupAdd(x);
    let size = subgroupAdd(1);
    let rank = subgroupExclusiveAdd(1);
    terms[item] = select(0.0, part, rank == 0);
    workgroupBarrier();
    var share = 0.0;
    for (var other = rank; other < GROUP; other += size) { share += terms[other]; }
    workgroupBarrier();
    return subgroupAdd(share);
}
