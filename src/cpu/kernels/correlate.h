/* The depthwise weight gradient, which mirrors slide.h: a strip of neighbouring cells stays in registers,
 * beside the sums of a few taps of a chain. Each source vector is loaded once, and meets a cell for each of
 * those taps. Strips never reach past a line's end, where a zero would turn an infinite source into NaN. */
#ifndef CG_CPU_KERNELS_CORRELATE_H
#define CG_CPU_KERNELS_CORRELATE_H

#include "cpu/kernels/slide.h"

INLINE void correlate_stretch(vec cells[LONG_STRIP], stretch k, int strip, int taps) {
    vec sums[MOST_TAPS] = {0};
    UNROLL for (int j = 0; j < strip + taps - 1; j++, k.a += k.a_step) {
        __asm__("" : "+r"(k.a), "+r"(k.present)); /* as in sum_stretch */
        if (__builtin_expect((k.present & 1U << j) != 0, 1)) {
            vec source = vec_load(k.a);
            KEEP_VECTOR(source);
            UNROLL for (int t = 0; t < taps; t++) if (j - t >= 0 && j - t < strip) sums[t] =
                vec_fma(source, cells[j - t], sums[t]);
        }
    }
    UNROLL for (int t = 0; t < taps; t++, k.b += k.b_step) {
        KEEP_SCALAR(k.b);
        vec_store(k.b, vec_load(k.b) + sums[t]);
    }
}

INLINE void correlate_strip(const cg_slide *s, const int64_t cell[CG_AXES], const real *a, real *b,
                            const real *c, int strip) {
    vec cells[LONG_STRIP];
    UNROLL for (int i = 0; i < strip; i++, c += s->c_steps[CG_W]) {
        KEEP_SCALAR(c);
        cells[i] = vec_load(c);
    }
    for (const cg_chain *chain = s->chains; chain < s->chains + s->chain_count; chain++)
        follow_chain(cells, s, chain, cell, a, b, strip, correlate_stretch);
}

static void correlate_line(const cg_slide *s, int64_t cell[CG_AXES], const real *a, real *c) {
    for (cell[CG_W] = 0; cell[CG_W] < s->cells[CG_W];) {
        const int64_t left = s->cells[CG_W] - cell[CG_W];
        const int strip = left >= LONG_STRIP ? LONG_STRIP : left >= CG_TAIL_STRIP ? CG_TAIL_STRIP : 1;
        real *b = (real *)s->b;
        for (int64_t channel = 0; channel < s->cells[CG_C]; channel += LANES, b += s->unit_step) {
            if (strip == LONG_STRIP)
                correlate_strip(s, cell, a + channel, b, c + channel, LONG_STRIP);
            else if (strip == CG_TAIL_STRIP)
                correlate_strip(s, cell, a + channel, b, c + channel, CG_TAIL_STRIP);
            else
                correlate_strip(s, cell, a + channel, b, c + channel, 1);
        }
        cell[CG_W] += strip;
        a += strip * s->a_steps[CG_W];
        c += strip * s->c_steps[CG_W];
    }
}

static void correlate(const cg_slide *s) { each_line(s, correlate_line); }

#endif
