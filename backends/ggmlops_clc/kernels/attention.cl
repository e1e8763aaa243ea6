// Attention on a CPU: a work item takes WIDTH queries, and PARTS * HEIGHT elements of their results, past one block of
// HEIGHT keys at a time. Each lane of a vector is a query, so the softmax never reduces across lanes.

#define DOWN (HEIGHT / ROWS)
#define EACH_PART(part) UNROLL for (int part = 0; part < PARTS; part++)

HELPER lanes larger(lanes a, lanes b) { return a > b ? a : b; }

// What to subtract from scores before exp. -inf would turn the masked ones into NaN.
HELPER lanes shift_for(lanes peak) { return peak == -INFINITY ? (lanes)0 : peak; }

// exp(x) for x up to 0. What would be subnormal is 0.
HELPER lanes decay(lanes x) {
    #pragma OPENCL FP_CONTRACT ON
    lanes rounded = x * M_LOG2E_F + (0x1.8p23f + 127);  // the low bits become a power of two's exponent
    lanes r = x - (rounded - (0x1.8p23f + 127)) * M_LN2_F;
    lanes power = ((((0.008290315f * r + 0.04189793f) * r + 0.16667636f) * r + 0.4999915f) * r + 0.9999997f) * r + 1;
    return x < -87 ? (lanes)0 : power * JOIN(as_float, LANES)(JOIN(as_uint, LANES)(rounded) << 23);
}

HELPER lanes capped(lanes x, float cap) {
    opened ratio = {x / cap};
    EACH_LANE(lane) ratio.each[lane] = tanh(ratio.each[lane]);
    return ratio.all * cap;
}

// As `multiply`, but a block's terms are summed apart, and a weight of 0 hides a value that is not finite.
HELPER void add_values(
    lanes sums[TILES][ROWS], lanes *weights, lanes *values, int width, int length, int depth
) {
    EACH_TILE(tile, width, length) {
        lanes held[ROWS];
        EACH_ROW(row) held[row] = 0;
        add_terms(held, weights, values, tile, depth);
#ifdef mask_type
        float zero = 0;  // such a value spoils every lane, the first too
        EACH_ROW(row) zero += held[row].s0 * 0;
        if (zero != 0) {
            EACH_ROW(row) held[row] = 0;
            for (int k = 0; k < depth; k++) {
                lanes weight = LANES_AT(weights, k, COLUMN_OF(tile));
                float *line = (float *)values + k * PITCH(HEIGHT) + ROW_OF(tile);
                EACH_ROW(row) held[row] += weight == 0 ? weight : weight * line[row];
            }
        }
#endif
        EACH_ROW(row) sums[tile][row] += held[row];
    }
}

KERNEL void run(PARAMETERS) {
    STAGED(columns, WIDTH, DEPTH);
    STAGED(rows, HEIGHT, DEPTH);
    STAGED(weights, WIDTH, HEIGHT);  // first the block's mask
    STAGED(partial, WIDTH, DOWN);    // a line from each row of tiles
    long rest = get_group_id(0);
    long left = digit(&rest, (queries + WIDTH - 1) / WIDTH) * WIDTH;
    long top = digit(&rest, (value_size + PARTS * HEIGHT - 1) / (PARTS * HEIGHT)) * (PARTS * HEIGHT);
    long head = digit(&rest, heads);
    MATRIX(dst, head, rest);
    MATRIX(q, head, rest);
    MATRIX(k, head, rest);
    MATRIX(v, head, rest);
    int width = min(queries - left, (long)WIDTH);
    float sink = -INFINITY;
#ifdef sinks_type
    MATRIX(sinks, 0, 0);
    sink = sinks_load(sinks, head * sinks_stride0);
#endif
#ifdef mask_type
    MATRIX(mask, head % mask_heads, rest % mask_batch);
    float slope = exp2(log_of_base * (head < whole ? head + 1 : head - whole + 0.5f));
#endif

    lanes results[PARTS][TILES][ROWS], scores[TILES][ROWS], peaks[TILES], totals[TILES];
    EACH_PART(part) clear(results[part], width, HEIGHT);
    EACH_TILE(tile, width, HEIGHT) peaks[tile] = sink, totals[tile] = 0;

    for (long start = 0; start < keys; start += HEIGHT) {
        int height = min(keys - start, (long)HEIGHT);
#ifdef mask_type
        STAGE(weights, WIDTH, HEIGHT, mask, 1, left, start, width, height);
        int sees = 0;
        for (int y = 0; y < height && !sees; y++)
            for (int x = 0; x < width; x++) sees |= ((float *)weights)[y * PITCH(WIDTH) + x] != -INFINITY;
        if (!sees) continue;
#endif

        clear(scores, width, height);
        for (long first = 0; first < size; first += DEPTH) {
            int depth = min(size - first, (long)DEPTH);
            STAGE(columns, WIDTH, DEPTH, q, 1, left, first, width, depth);
            STAGE(rows, HEIGHT, DEPTH, k, 1, start, first, height, depth);
            multiply(scores, columns, rows, width, height, depth);
        }

        EACH_TILE(tile, width, height) {
            lanes peak = peaks[tile];
            EACH_ROW(row) {
                int key = ROW_OF(tile) + row;
                lanes score = -INFINITY;
                if (key < height) {
                    score = scores[tile][row] * scale;
                    if (HAS_SOFTCAP) score = capped(score, softcap);
#ifdef mask_type
                    lanes bias = LANES_AT(weights, key, COLUMN_OF(tile));
                    score = bias == -INFINITY ? bias : score + bias * slope;
#endif
                }
                peak = larger(scores[tile][row] = score, peak);
            }
            LANES_AT(partial, ROW_OF(tile) / ROWS, COLUMN_OF(tile)) = peak;
        }

        EACH_TILE(tile, width, HEIGHT) {
            lanes peak = peaks[tile];
            for (int line = 0; line * ROWS < height; line++)
                peak = larger(LANES_AT(partial, line, COLUMN_OF(tile)), peak);
            lanes shift = shift_for(peak), keep = decay(peaks[tile] - shift), total = 0;
            peaks[tile] = peak;
            EACH_PART(part) EACH_ROW(row) results[part][tile][row] *= keep;
            if (ROW_OF(tile) < height) EACH_ROW(row)
                total += LANES_AT(weights, ROW_OF(tile) + row, COLUMN_OF(tile)) = decay(scores[tile][row] - shift);
            totals[tile] = totals[tile] * keep + total;
        }

        EACH_PART(part) {
            int length = clamp(value_size - top - part * HEIGHT, 0L, (long)HEIGHT);
            for (int first = 0; first < height; first += DEPTH) {
                int depth = min(height - first, DEPTH);
                STAGE(rows, HEIGHT, DEPTH, v, 0, top + part * HEIGHT, start + first, length, depth);
                add_values(results[part], &LANES_AT(weights, first, 0), rows, width, length, depth);
            }
        }
    }

    EACH_TILE(tile, width, HEIGHT) LANES_AT(partial, ROW_OF(tile) / ROWS, COLUMN_OF(tile)) = totals[tile];
    EACH_TILE(tile, width, HEIGHT) {
        lanes total = decay(sink - shift_for(peaks[tile]));
        for (int line = 0; line < DOWN; line++) total += LANES_AT(partial, line, COLUMN_OF(tile));
        lanes gain = total == 0 ? (lanes)0 : 1 / total;
        EACH_PART(part) EACH_ROW(row) {
            long element = top + part * HEIGHT + ROW_OF(tile) + row;
            opened result = {results[part][tile][row] * gain};
            global float *out = dst + element * dst_stride0 + (left + COLUMN_OF(tile)) * dst_stride1;
            if (element < value_size) EACH_LANE(lane)
                if (COLUMN_OF(tile) + lane < width) out[lane * dst_stride1] = result.each[lane];
        }
    }
}
