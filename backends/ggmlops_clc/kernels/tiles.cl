// What the product and attention share. A group holds a block of WIDTH x HEIGHT sums, cut into tiles of
// ROWS vectors, and stages DEPTH terms of each operand at a time.
//
// On a GPU each of 16 x 16 work items has one tile, or each of fewer has several. On a CPU a group is one
// item, which has all the tiles and stages in its own memory: no barrier is left for the runtime to emulate.

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define HELPER static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#pragma clang diagnostic ignored "-Wpsabi"  // about vectors wider than the CPU's, on standard error

// Give `lanes` to no built-in function: PoCL 3.0 cannot read back the cached program if it is that wide.
typedef JOIN(float, LANES) lanes;
typedef union { lanes all; float each[LANES]; } opened;
#define EACH_LANE(lane) UNROLL for (int lane = 0; lane < LANES; lane++)

#if GROUP == 1
#define KERNEL kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(lanes)))
#define SHARED private
#define MEET()
#define ITEM 0
#define SIDE 1
#define REACH(count, limit) (count)
#else
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
#define SHARED local
#define MEET() barrier(CLK_LOCAL_MEM_FENCE)
#define ITEM ((int)get_local_id(0))
#define SIDE (GROUP == 256 ? 16 : GROUP == 64 ? 8 : 4)
#define REACH(count, limit) (limit)  // a constant, so that loops unroll
#endif

#define ACROSS (WIDTH / LANES)
#define TILES (ACROSS * (HEIGHT / ROWS) / GROUP)
#define COLUMN_OF(tile) (((tile) * GROUP + ITEM) % ACROSS * LANES)
#define ROW_OF(tile) (((tile) * GROUP + ITEM) / ACROSS * ROWS)
#define EACH_TILE(tile, width, height) \
    for (int tile = 0; tile < TILES; tile++) \
        if (COLUMN_OF(tile) < REACH(width, WIDTH) && ROW_OF(tile) < REACH(height, HEIGHT))
#define EACH_ROW(row) UNROLL for (int row = 0; row < ROWS; row++)

// Staged lines are a vector longer than their data, which spreads a column over the memory's banks.
#define PITCH(length) ((length) + LANES)
#define STAGED(name, length, lines) SHARED lanes name[PITCH(length) / LANES * (lines)]
#define LANES_AT(staged, line, column) (staged)[((line) * PITCH(WIDTH) + (column)) / LANES]

// The matrix of an operand that goes with the result's (i2, i3).
#define MATRIX(name, i2, i3) \
    TYPED(name##_type, name); \
    name += (i2) / name##_group2 * name##_stride2 + (i3) / name##_group3 * name##_stride3

// Move `a` to the matrix that a product's route chooses, and set `start` and `stop` to its rows.
#ifdef routes_type
#define FOLLOW_ROUTE(number) \
    TYPED(i32, routes); \
    routes += 3 * (number); \
    long chosen = (long)routes[0] - first_matrix, exists = chosen >= 0 && chosen < matrices; \
    long start = routes[1], stop = exists ? routes[2] : start; \
    a += exists ? chosen * matrix_step : 0
#else
#define FOLLOW_ROUTE(number) long start = 0, stop = n
#endif

// Copy `columns` x `lines` elements, of which `columns` lie along `axis` (0 or 1), from a corner of an
// operand. Neighbouring items take neighbours in memory. What else a tile reaches becomes 0.
#define STAGE(staged, length, most_lines, name, axis, first_column, first_line, columns, lines) { \
    long across = axis ? name##_stride1 : name##_stride0, down = axis ? name##_stride0 : name##_stride1; \
    global name##_type *corner = name + (first_column) * across + (first_line) * down; \
    int wide = REACH(min(((columns) + 15) & -16, length), length), tall = REACH(lines, most_lines); \
    int is_along = axis == name##_nearest; \
    for (int outer = 0; outer < (is_along ? tall : wide); outer += SIDE) \
        for (int inner = 0; inner < (is_along ? wide : tall); inner += SIDE) { \
            int near = inner + ITEM % SIDE, far = outer + ITEM / SIDE; \
            int x = is_along ? near : far, y = is_along ? far : near; \
            ((SHARED float *)(staged))[y * PITCH(length) + x] = \
                x < (columns) && y < (lines) ? name##_load(corner, x * across + y * down) : 0; \
        } \
}

HELPER void clear(lanes sums[TILES][ROWS], int width, int height) {
    EACH_TILE(tile, width, height) EACH_ROW(row) sums[tile][row] = 0;
}

// held[row] += columns[column, k] * rows[row, k] in one tile, for each of `depth` staged lines k.
HELPER void add_terms(lanes held[ROWS], SHARED lanes *columns, SHARED lanes *rows, int tile, int depth) {
    for (int k = 0; k < REACH(depth, DEPTH); k++) {
        lanes column = LANES_AT(columns, k, COLUMN_OF(tile));
        SHARED float *line = (SHARED float *)rows + k * PITCH(HEIGHT) + ROW_OF(tile);
        EACH_ROW(row) {
            #pragma OPENCL FP_CONTRACT ON
            held[row] = column * line[row] + held[row];
        }
    }
}

// The same for all tiles.
HELPER void multiply(
    lanes sums[TILES][ROWS], SHARED lanes *columns, SHARED lanes *rows, int width, int height, int depth
) {
    EACH_TILE(tile, width, height) {
        lanes held[ROWS];
        EACH_ROW(row) held[row] = sums[tile][row];
        add_terms(held, columns, rows, tile, depth);
        EACH_ROW(row) sums[tile][row] = held[row];
    }
}

// Take the lowest digit off a group's number.
HELPER long digit(long *rest, long base) {
    long lowest = *rest % base;
    *rest /= base;
    return lowest;
}
