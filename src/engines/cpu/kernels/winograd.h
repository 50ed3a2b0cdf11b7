/* The transforms of Winograd's F(2x2, 3x3), with channels as lanes. In one dimension, two results of three
 * taps over four sources take four products:
 *
 *     source   s0 - s2,  s1 + s2,             s2 - s1,             s1 - s3
 *     filter   f0,       (f0 + f1 + f2) / 2,  (f0 - f1 + f2) / 2,  f2
 *     result   p0 + p1 + p2  and  p1 - p2 - p3
 *
 * A weight gradient takes the last two backwards. Halves are the only fractions, so small integers stay
 * exact. */
#ifndef CG_CPU_KERNELS_WINOGRAD_H
#define CG_CPU_KERNELS_WINOGRAD_H

enum { SIDE = 4, FILTER_SIDE = 3, DENSE_SIDE = 2 };

/* Over the filters of a dense channel, the sum of the largest taps to that of the smallest. Random weights
 * have about 15. */
enum { MOST_TAP_RATIO = 64 };

typedef enum transform { FROM_SOURCE, FROM_DENSE, TO_DENSE, FROM_FILTER, TO_FILTER } transform;

INLINE void transform_line(vec *v, ptrdiff_t step, transform which) {
    const vec v0 = v[0], v1 = v[step], v2 = v[2 * step], v3 = v[3 * step];
    const real half = (real)0.5;
    const vec results[][SIDE] = {
        [FROM_SOURCE] = {v0 - v2, v1 + v2, v2 - v1, v1 - v3},
        [FROM_DENSE] = {v0, v0 + v1, v0 - v1, -v1},
        [TO_DENSE] = {v0 + v1 + v2, v1 - v2 - v3},
        [FROM_FILTER] = {v0, (v0 + v2 + v1) * half, (v0 + v2 - v1) * half, v2},
        [TO_FILTER] = {v0 + (v1 + v2) * half, (v1 - v2) * half, v3 + (v1 + v2) * half},
    };
    UNROLL for (int i = 0; i < SIDE; i++) v[i * step] = results[which][i];
}

INLINE void transform_square(vec v[CG_POINTS], transform which) {
    UNROLL for (ptrdiff_t i = 0; i < SIDE; i++) transform_line(v + i * SIDE, 1, which);
    UNROLL for (ptrdiff_t j = 0; j < SIDE; j++) transform_line(v + j, SIDE, which);
}

INLINE void load_points(vec v[CG_POINTS], const real *points, int64_t step) {
    UNROLL for (int i = 0; i < CG_POINTS; i++, points += step) {
        KEEP_SCALAR(points);
        v[i] = vec_load(points);
    }
}

INLINE void store_points(const vec v[CG_POINTS], real *points, int64_t step) {
    UNROLL for (int i = 0; i < CG_POINTS; i++, points += step) {
        KEEP_SCALAR(points);
        vec_store(points, v[i]);
    }
}

/* Bit i * SIDE + j of `present` tells whether the cell's pixel (i, j) exists. */
INLINE void transform_cell(const cg_plane *p, real *pixels, real *points, unsigned present, transform which) {
    const int pixels_across = which == FROM_SOURCE ? SIDE : DENSE_SIDE;
    for (int64_t c = 0; c < p->channels; c += LANES) {
        vec v[CG_POINTS] = {0};
        if (which == TO_DENSE) {
            load_points(v, points + c, p->point_step);
            transform_square(v, which);
            add_to_checksum(p->checksum, (v[0] + v[1]) + (v[SIDE] + v[SIDE + 1]));
        }
        real *row = pixels + c;
        UNROLL for (int i = 0; i < pixels_across; i++, row += p->pixel_steps[0]) {
            KEEP_SCALAR(row);
            UNROLL for (int j = 0; j < pixels_across; j++) if (present >> (i * SIDE + j) & 1) {
                if (which == TO_DENSE)
                    vec_store(row + j * p->pixel_steps[1], v[i * SIDE + j]);
                else
                    v[i * SIDE + j] = vec_load(row + j * p->pixel_steps[1]);
            }
        }
        if (which != TO_DENSE) {
            transform_square(v, which);
            store_points(v, points + c, p->point_step);
        }
    }
}

INLINE unsigned present_pixels(cg_range range, int64_t cell, int pixels_across, int bits_apart) {
    unsigned bits = 0;
    UNROLL for (int i = 0; i < pixels_across; i++) {
        const int64_t pixel = cell * DENSE_SIDE + i;
        bits |= (unsigned)(pixel >= range.first && pixel < range.end) << (i * bits_apart);
    }
    return bits;
}

INLINE void transform_plane(const cg_plane *plane, transform which) {
    const cg_plane p = *plane; /* a copy, which the stores cannot alias */
    const int pixels_across = which == FROM_SOURCE ? SIDE : DENSE_SIDE;
    const unsigned all = which == FROM_SOURCE ? 0xffff : 0x33;
    for (int64_t h = 0; h < p.cells[0]; h++) {
        const unsigned rows = present_pixels(p.present[0], h, pixels_across, SIDE);
        for (int64_t w = 0; w < p.cells[1]; w++) {
            const unsigned present = rows * present_pixels(p.present[1], w, pixels_across, 1);
            real *pixels = (real *)p.pixels + DENSE_SIDE * (h * p.pixel_steps[0] + w * p.pixel_steps[1]);
            real *points = (real *)p.points + h * p.cell_steps[0] + w * p.cell_steps[1];
            if (present == all)
                transform_cell(&p, pixels, points, all, which);
            else
                transform_cell(&p, pixels, points, present, which);
        }
    }
}

static void from_source(const cg_plane *plane) { transform_plane(plane, FROM_SOURCE); }
static void from_dense(const cg_plane *plane) { transform_plane(plane, FROM_DENSE); }
static void to_dense(const cg_plane *plane) { transform_plane(plane, TO_DENSE); }

static bool suits_winograd(const char *taps, int64_t rows, int64_t width, int64_t point_step) {
    index_vec unsafe = {0};
    for (int64_t column = 0; column < width; column += LANES) {
        vec smallest = {0}, largest = {0};
        for (const real *at = (const real *)taps + column; at < (const real *)taps + rows * width;
             at += width) {
            vec low = magnitude(vec_load(at)), high = low;
            UNROLL for (int tap = 1; tap < FILTER_SIDE * FILTER_SIDE; tap++) {
                const vec size = magnitude(vec_load(at + tap * point_step));
                low = vec_min(low, size);
                high = vec_max(high, size);
            }
            unsafe |= (index_vec)(low == 0) & (index_vec)(high != 0);
            smallest += low;
            largest += high;
        }
        unsafe |= ~(index_vec)(largest * ((real)1 / MOST_TAP_RATIO) <= smallest);
    }
    return !any_lane(unsafe);
}

static void from_filters(char *points, int64_t count, int64_t point_step) {
    for (real *at = (real *)points; at < (real *)points + count; at += LANES) {
        vec v[CG_POINTS] = {0};
        UNROLL for (int i = 0; i < FILTER_SIDE; i++) UNROLL for (int j = 0; j < FILTER_SIDE; j++)
            v[i * SIDE + j] = vec_load(at + (i * FILTER_SIDE + j) * point_step);
        transform_square(v, FROM_FILTER);
        store_points(v, at, point_step);
    }
}

static void to_filters(char *points, int64_t count, int64_t point_step) {
    for (real *at = (real *)points; at < (real *)points + count; at += LANES) {
        vec v[CG_POINTS];
        load_points(v, at, point_step);
        transform_square(v, TO_FILTER);
        UNROLL for (int i = 0; i < FILTER_SIDE; i++) UNROLL for (int j = 0; j < FILTER_SIDE; j++)
            vec_store(at + (i * FILTER_SIDE + j) * point_step, v[i * SIDE + j]);
    }
}

#endif
