// MatMul: a group sums one block of the result, WIDTH rows of `a` by HEIGHT of `b`. It stages DEPTH terms of
// each at a time, as f32 and from any strides. tiles.cl shares the block out between the work items.

KERNEL void run(PARAMETERS) {
    STAGED(columns, WIDTH, DEPTH);
    STAGED(rows, HEIGHT, DEPTH);
    long rest = get_group_id(0);
    long left = digit(&rest, (m + WIDTH - 1) / WIDTH) * WIDTH;
    long top = digit(&rest, (n + HEIGHT - 1) / HEIGHT) * HEIGHT;
    long i2 = digit(&rest, count);
    MATRIX(dst, i2, rest);
    MATRIX(a, i2, rest);
    MATRIX(b, i2, rest);
    FOLLOW_ROUTE(i2 + count * rest);
    top += start;
    if (top >= stop) return;
    int width = min(m - left, (long)WIDTH), height = min(stop - top, (long)HEIGHT);

    lanes sums[TILES][ROWS];
    clear(sums, width, height);
#if IS_LONG
    lanes earlier[TILES][ROWS];
    clear(earlier, width, height);
#endif
    for (long first = 0; first < k; first += DEPTH) {
        int depth = min(k - first, (long)DEPTH);
        STAGE(columns, WIDTH, DEPTH, a, 1, left, first, width, depth);
        STAGE(rows, HEIGHT, DEPTH, b, 1, top, first, height, depth);
        MEET();
        multiply(sums, columns, rows, width, height, depth);
        MEET();
#if IS_LONG
        if (first % RUN == 0) EACH_TILE(tile, width, height) EACH_ROW(row)
            earlier[tile][row] += sums[tile][row], sums[tile][row] = 0;
#endif
    }
#if IS_LONG
    EACH_TILE(tile, width, height) EACH_ROW(row) sums[tile][row] += earlier[tile][row];
#endif

    EACH_TILE(tile, width, height) EACH_ROW(row) {
        int x = COLUMN_OF(tile), y = ROW_OF(tile) + row;
        if (y >= height) continue;
        global float *out = dst + (left + x) * dst_stride0 + (top + y) * dst_stride1;
        opened sum = {sums[tile][row]};
        if (x + LANES <= width) EACH_LANE(lane) out[lane * dst_stride0] = sum.each[lane];
        else EACH_LANE(lane) if (x + lane < width) out[lane * dst_stride0] = sum.each[lane];
    }
}
