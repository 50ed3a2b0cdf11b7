/* cg_product, the one loop behind every pass. A block of rows by columns of sums stays in registers while the
 * runs go by. Each step loads the columns of b once, then one element of a for each row. */
#ifndef CG_CPU_KERNELS_MULTIPLY_H
#define CG_CPU_KERNELS_MULTIPLY_H

#include "cpu/kernels/fetch.h"

/* A row takes a general register for its pointer, and a vector register for each column. */
enum { MOST_ROWS = 9, MOST_COLUMNS = REGISTERS == 32 ? 4 : 3, SUM_REGISTERS = REGISTERS * 3 / 4 };
#define ROWS_FOR(columns) (SUM_REGISTERS / (columns) < MOST_ROWS ? SUM_REGISTERS / (columns) : MOST_ROWS)

INLINE vec load_column(const real *b, int column, cg_lanes lanes) {
    return lanes == CG_LANES_PIXELS ? vec_splat(b[column]) : vec_load(b + (ptrdiff_t)column * LANES);
}

INLINE void sum_steps(vec sums[MOST_ROWS][CG_MAX_COLUMNS], const real *const a[MOST_ROWS],
                      const cg_product *p, cg_offsets run, int64_t left, cg_lanes lanes, int columns) {
    const real *b = (const real *)p->b + run.other;
    int64_t at = run.a;
    do {
        vec factors[CG_MAX_COLUMNS];
        UNROLL for (int n = 0; n < columns; n++) factors[n] = load_column(b, n, lanes);
        UNROLL for (int m = 0; m < ROWS_FOR(columns); m++) {
            vec element = lanes == CG_LANES_CHANNELS ? vec_splat(a[m][at]) : vec_load(a[m] + at);
            if (columns > 1)
                KEEP_IN_REGISTER(element);
            UNROLL for (int n = 0; n < columns; n++) sums[m][n] = vec_fma(element, factors[n], sums[m][n]);
        }
        at += p->a_step;
        b += p->b_step;
    } while (--left);
}

INLINE void sum_run(vec sums[MOST_ROWS][CG_MAX_COLUMNS], const real *const a[MOST_ROWS], const cg_product *p,
                    cg_offsets run, cg_lanes lanes, int columns) {
    for (int64_t left = p->length; left > 0; left -= CG_STEPS_PER_TURN) {
        fetch_ahead(p->ahead);
        sum_steps(sums, a, p, run, cg_min(left, CG_STEPS_PER_TURN), lanes, columns);
        run.a += CG_STEPS_PER_TURN * p->a_step;
        run.other += CG_STEPS_PER_TURN * p->b_step;
    }
}

INLINE void store_row(const vec sums[CG_MAX_COLUMNS], const cg_product *p, int64_t offset, bool add,
                      int columns) {
    UNROLL for (int n = 0; n < columns; n++) {
        real *c = (real *)p->c + offset + n * p->c_step;
        vec_store(c, add ? sums[n] + vec_load(c) : sums[n]);
    }
}

INLINE void multiply(const cg_product *product, cg_lanes lanes, int columns) {
    const cg_product p = *product; /* a copy, which the stores cannot alias */
    const int rows = ROWS_FOR(columns);
    for (int64_t first = 0; first < p.row_count; first += rows) {
        const cg_offsets *row = p.rows + first;
        const int64_t last = cg_min(p.row_count - first, rows) - 1;
        const real *a[MOST_ROWS];
        vec sums[MOST_ROWS][CG_MAX_COLUMNS];
        UNROLL for (int n = 0; n < columns; n++) {
            const vec start = p.bias && !p.add ? load_column((const real *)p.bias, n, lanes) : (vec){0};
            UNROLL for (int m = 0; m < rows; m++) sums[m][n] = start;
        }
        /* Rows past the end repeat the last one, and are not stored. */
        UNROLL for (int m = 0; m < rows; m++) a[m] = (const real *)p.a + row[cg_min(m, last)].a;
        for (const cg_offsets *run = p.runs; run < p.runs + p.run_count; run++)
            sum_run(sums, a, &p, *run, lanes, columns);
        if (p.add) {
            UNROLL for (int m = 0; m < rows; m++) if (m <= last)
                store_row(sums[m], &p, row[m].other, true, columns);
        } else {
            UNROLL for (int m = 0; m < rows; m++) if (m <= last)
                store_row(sums[m], &p, row[m].other, false, columns);
        }
    }
}

#define DEFINE_MULTIPLY(name, lanes, columns)                                                                \
    static void name##_##columns(const cg_product *product) {                                                \
        if ((columns) <= MOST_COLUMNS)                                                                       \
            multiply(product, lanes, columns);                                                               \
    }
#define DEFINE_MULTIPLIES(name, lanes)                                                                       \
    DEFINE_MULTIPLY(name, lanes, 1)                                                                          \
    DEFINE_MULTIPLY(name, lanes, 2) DEFINE_MULTIPLY(name, lanes, 3) DEFINE_MULTIPLY(name, lanes, 4)
#define MULTIPLIES(name) {name##_1, name##_2, name##_3, name##_4}

DEFINE_MULTIPLIES(multiply_channels, CG_LANES_CHANNELS)
DEFINE_MULTIPLIES(multiply_groups, CG_LANES_GROUPS)
DEFINE_MULTIPLIES(multiply_pixels, CG_LANES_PIXELS)

#endif
