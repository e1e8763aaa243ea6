// A group takes four queries, as the lanes of a vector, past 64 keys at a time. Each invocation scores one key,
// and then adds the weighted values to every 64th element of the results. The softmax is a running one.

const LOWEST = -0x1.fffffep127f;
var<workgroup> scores: array<vec4<f32>, 64>;
var<workgroup> weights: array<vec4<f32>, 64>;

fn decay(x: vec4<f32>) -> vec4<f32> { return vec4(exp_of(x.x), exp_of(x.y), exp_of(x.z), exp_of(x.w)); }

@compute @workgroup_size(64)
fn run(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) invocation: u32) {
    let group = i32(place.x + place.y * ACROSS);
    if group >= groups() { return; }
    let item = i32(invocation);
    let bands = (queries() + 3) / 4;
    let head = group / bands % heads();
    let image = group / bands / heads();
    let wanted = group % bands * 4 + vec4(0, 1, 2, 3);
    let rows = min(wanted, vec4(queries() - 1));

    var results = array<vec4<f32>, PARTS>();
    var peak = vec4(larger(sink(head), LOWEST));
    var total = vec4(select(0.0, exp_of(sink(head) - peak.x), HAS_SINKS != 0));
    for (var start = 0; start < keys(); start += 64) {
        let key = start + item;
        var bias = vec4(0.0);
        var is_seen = vec4(false);
        if key < keys() {
            bias = vec4(from_mask(key, rows.x, head, image), from_mask(key, rows.y, head, image),
                        from_mask(key, rows.z, head, image), from_mask(key, rows.w, head, image));
            is_seen = !vec4(is_hidden(bias.x), is_hidden(bias.y), is_hidden(bias.z), is_hidden(bias.w));
        }
        var dots = vec4(0.0);
        for (var d = 0; d < select(0, size(), any(is_seen)); d++) {
            dots += from_k(d, key, head, image) * vec4(from_q(d, rows.x, head, image), from_q(d, rows.y, head, image),
                                                       from_q(d, rows.z, head, image), from_q(d, rows.w, head, image));
        }
        let score = vec4(scored(dots.x), scored(dots.y), scored(dots.z), scored(dots.w)) + bias * slope(head);
        scores[item] = select(vec4(LOWEST), score, is_seen);
        workgroupBarrier();

        let before = peak;
        for (var other = 0; other < 64; other++) { peak = max(peak, scores[other]); }
        weights[item] = select(vec4(0.0), decay(score - peak), is_seen);
        workgroupBarrier();

        let keep = decay(before - peak);
        var added = vec4(0.0);
        for (var other = 0; other < 64; other++) { added += weights[other]; }
        total = total * keep + added;
        for (var part = 0; part < PARTS; part++) {
            let element = part * 64 + item;
            var sum = vec4(0.0);
            for (var other = 0; other < select(0, 64, element < value_size()); other++) {
                // A weight of 0 hides a value that is not finite.
                let counts = bitcast<vec4<i32>>(weights[other]) != vec4(0);
                if any(counts) { sum += select(vec4(0.0), weights[other] * from_v(element, start + other, head, image), counts); }
            }
            results[part] = results[part] * keep + sum;
        }
    }
    let gain = select(1.0 / total, vec4(0.0), bitcast<vec4<i32>>(total) == vec4(0));
    for (var part = 0; part < PARTS; part++) {
        let result = results[part] * gain;
        for (var lane = 0; lane < 4; lane++) {
            if (part * 64 + item < value_size()) & (wanted[lane] < queries()) {
                put(part * 64 + item, wanted[lane], head, image, result[lane]);
            }
        }
    }
}
