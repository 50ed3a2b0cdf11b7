/* cg_slide: depthwise sums, with channels as lanes. A strip of neighbouring cells keeps its sums in
 * registers, beside a few taps of a chain. Each source vector is then loaded once, and meets all of those
 * taps. */
#ifndef CG_CPU_KERNELS_SLIDE_H
#define CG_CPU_KERNELS_SLIDE_H

#include "cpu/kernels/fetch.h"

enum {
    MOST_TAPS = 7,
    SHORT_STRIP = CG_SHORT_STRIP,
    LONG_STRIP = REGISTERS == 32 ? 2 * SHORT_STRIP : SHORT_STRIP
};

/* Some taps of a chain. Bit j of `present` tells whether the source position j steps from `a` exists. */
typedef struct stretch {
    const real *a;
    real *b;
    int64_t a_step, b_step;
    uint32_t present;
} stretch;

INLINE void sum_stretch(vec sums[LONG_STRIP], stretch k, int strip, int taps) {
    vec weights[MOST_TAPS];
    UNROLL for (int t = 0; t < taps; t++, k.b += k.b_step) {
        KEEP_SCALAR(k.b);
        weights[t] = vec_load(k.b);
    }
    UNROLL for (int j = 0; j < strip + taps - 1; j++, k.a += k.a_step) {
        __asm__("" : "+r"(k.a), "+r"(k.present)); /* as KEEP_SCALAR, but tied, so that neither is hoisted */
        if (__builtin_expect((k.present & 1U << j) != 0, 1)) {
            vec source = vec_load(k.a);
            KEEP_VECTOR(source);
            UNROLL for (int t = 0; t < taps; t++) if (j - t >= 0 && j - t < strip) sums[j - t] =
                vec_fma(source, weights[t], sums[j - t]);
        }
    }
}

INLINE bool holds(cg_range range, int64_t cell) { return cell >= range.first && cell < range.end; }

/* `held` is what the strip keeps in registers. */
typedef void stretch_kernel(vec held[LONG_STRIP], stretch k, int strip, int taps);

INLINE void follow_rows(vec held[LONG_STRIP], const cg_slide *s, const int64_t cell[CG_AXES], stretch k,
                        int strip, int taps, stretch_kernel *kernel) {
    for (const cg_tap_row *row = s->rows; row < s->rows + s->row_count; row++) {
        fetch_ahead(s->ahead);
        if (holds(row->depth, cell[CG_D]) && holds(row->height, cell[CG_H]))
            kernel(held, (stretch){k.a + row->start.a, k.b + row->start.other, k.a_step, k.b_step, k.present},
                   strip, taps);
    }
}

INLINE uint32_t bits_below(int64_t count) { return (1U << cg_clamp(count, 0, LONG_STRIP + MOST_TAPS)) - 1; }

INLINE void follow_chain(vec held[LONG_STRIP], const cg_slide *s, const cg_chain *chain,
                         const int64_t cell[CG_AXES], const real *a, real *b, int strip,
                         stretch_kernel *kernel) {
    const int64_t first = chain->width.first - cell[CG_W], end = chain->width.end - cell[CG_W],
                  last = cg_min(end, chain->taps);
    for (int64_t tap = cg_max(first - strip + 1, 0); tap < last; tap += MOST_TAPS) {
        const stretch k = {a + chain->start.a + tap * s->a_steps[CG_W],
                           b + chain->start.other + tap * s->b_step, s->a_steps[CG_W], s->b_step,
                           bits_below(end - tap) & ~bits_below(first - tap)};
        UNROLL for (int taps = 1; taps <= MOST_TAPS; taps++) if (taps == cg_min(last - tap, MOST_TAPS))
            follow_rows(held, s, cell, k, strip, taps, kernel);
    }
}

INLINE void sum_strip(const cg_slide *s, const int64_t cell[CG_AXES], const real *a, real *b, real *c,
                      int strip) {
    vec sums[LONG_STRIP];
    const vec start = s->bias ? vec_load(b - LANES) : (vec){0};
    UNROLL for (int i = 0; i < strip; i++) sums[i] = start;
    for (const cg_chain *chain = s->chains; chain < s->chains + s->chain_count; chain++)
        follow_chain(sums, s, chain, cell, a, b, strip, sum_stretch);
    const int64_t count = s->cells[CG_W] - cell[CG_W], c_step = s->c_steps[CG_W];
    UNROLL for (int i = 0; i < strip; i++, c += c_step) {
        KEEP_SCALAR(c);
        if (i < count)
            vec_store(c, sums[i]);
    }
}

static void slide_line(const cg_slide *s, int64_t cell[CG_AXES], const real *a, real *c) {
    for (cell[CG_W] = 0; cell[CG_W] < s->cells[CG_W]; cell[CG_W] += LONG_STRIP) {
        for (int64_t unit = 0; unit * LANES < s->cells[CG_C]; unit++) {
            const int64_t channel = unit ? cg_min(unit * LANES, s->cells[CG_C] - LANES) : 0;
            real *b = (real *)s->b + unit * s->unit_step;
            if (LONG_STRIP > SHORT_STRIP && s->cells[CG_W] - cell[CG_W] > SHORT_STRIP)
                sum_strip(s, cell, a + channel, b, c + channel, LONG_STRIP);
            else
                sum_strip(s, cell, a + channel, b, c + channel, SHORT_STRIP);
        }
        a += LONG_STRIP * s->a_steps[CG_W];
        c += LONG_STRIP * s->c_steps[CG_W];
    }
}

typedef void line_kernel(const cg_slide *s, int64_t cell[CG_AXES], const real *a, real *c);

INLINE void each_line(const cg_slide *s, line_kernel *kernel) {
    int64_t cell[CG_AXES] = {0};
    for (cell[CG_N] = 0; cell[CG_N] < s->cells[CG_N]; cell[CG_N]++)
        for (cell[CG_D] = 0; cell[CG_D] < s->cells[CG_D]; cell[CG_D]++)
            for (cell[CG_H] = 0; cell[CG_H] < s->cells[CG_H]; cell[CG_H]++) {
                const real *a = (const real *)s->a;
                real *c = (real *)s->c;
                for (int axis = CG_N; axis < CG_W; axis++) {
                    a += cell[axis] * s->a_steps[axis];
                    c += cell[axis] * s->c_steps[axis];
                }
                kernel(s, cell, a, c);
            }
}

static void slide(const cg_slide *s) { each_line(s, slide_line); }

#endif
