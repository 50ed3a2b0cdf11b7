/* The tensor is cut into boxes, and those into a fixed number of parts, so the bits do not depend on the
 * threads. Each part keeps a total for each channel. */
#include "engines/cpu/pack/magnitudes.h"

#include "base/integer.h"
#include "base/interrupt.h"
#include "engines/cpu/pack/tile.h"
#include "engines/cpu/threads/parallel.h"
#include "tensor/scalar.h"

enum { BOX_ELEMENTS = 2048, LANES = 32, MOST_PARTS = 64, MOST_TOTALS = 1 << 16 };

static const double ELEMENT_SECONDS = 4e-10;

typedef struct cutting {
    const cg_magnitudes_job *job;
    cg_layout layout;
    const int *order; /* of the axes in a box's tile, the fastest first */
    int64_t extent[CG_AXES], boxes, parts;
    double *totals; /* [parts][channels] */
} cutting;

static cutting cutting_of(const cg_magnitudes_job *job) {
    static const int orders[][CG_AXES] = {[CG_CHANNELS_FIRST] = {CG_W, CG_H, CG_D, CG_N, CG_C},
                                          [CG_CHANNELS_LAST] = {CG_C, CG_W, CG_H, CG_D, CG_N}};
    const cg_view *values = &job->values;
    const bool are_vectors = cg_view_pixels(values) == 1 && values->strides[CG_C] == 1;
    cutting self = {job, cg_view_layout(values, are_vectors ? CG_CHANNELS_LAST : CG_CHANNELS_FIRST),
                    .boxes = 1};
    self.order = orders[self.layout];
    for (int64_t i = 0, room = BOX_ELEMENTS; i < CG_AXES; i++) {
        const int axis = self.order[i];
        self.extent[axis] = cg_min(values->shape[axis], room);
        self.boxes *= cg_ceil_div(values->shape[axis], self.extent[axis]);
        room /= self.extent[axis];
    }
    self.parts = cg_clamp(MOST_TOTALS / values->shape[CG_C], 1, cg_min(self.boxes, MOST_PARTS));
    return self;
}

/* Joins each of `count` reals to a total of its own. With a constant kind, the loops become vector code. */
static inline void join_kind(cg_magnitude kind, const char *reals, bool wide, int64_t count,
                             double *restrict totals) {
    for (int64_t i = 0; wide && i < count; i++)
        totals[i] = cg_magnitude_join(kind, totals[i], cg_magnitude_term(kind, ((const double *)reals)[i]));
    for (int64_t i = 0; !wide && i < count; i++)
        totals[i] = cg_magnitude_join(kind, totals[i], cg_magnitude_term(kind, ((const float *)reals)[i]));
}

static void join_rows(cg_magnitude kind, const cg_simd *simd, const char *reals, int64_t count, int64_t width,
                      double *totals) {
    const bool wide = simd->dtype == CG_FLOAT64;
    for (int64_t first = 0; first < count; first += width) {
        const char *row = reals + first * simd->bytes;
        const int64_t length = cg_min(width, count - first);
        if (kind == CG_ABSOLUTE_SUM)
            join_kind(CG_ABSOLUTE_SUM, row, wide, length, totals);
        else if (kind == CG_L2_NORM)
            join_kind(CG_L2_NORM, row, wide, length, totals);
        else
            join_kind(CG_LARGEST_MAGNITUDE, row, wide, length, totals);
    }
}

static void join_box(const cutting *self, int64_t number, double *totals) {
    const cg_view *values = &self->job->values;
    const cg_magnitude kind = self->job->kind;
    const cg_simd *simd = cg_simd_for(values->dtype);
    union {
        double wide[BOX_ELEMENTS];
        float narrow[BOX_ELEMENTS];
    } reals;
    cg_box box = cg_box_of(values);
    cg_tile tile = {(char *)&reals};
    int64_t count = 1;
    for (int i = 0; i < CG_AXES; i++) {
        const int axis = self->order[i];
        const int64_t steps = cg_ceil_div(values->shape[axis], self->extent[axis]);
        box.start[axis] = number % steps * self->extent[axis];
        box.count[axis] = cg_min(self->extent[axis], values->shape[axis] - box.start[axis]);
        tile.strides[axis] = count;
        count *= box.count[axis];
        number /= steps;
    }
    cg_tile_read(simd, &(cg_operand){*values}, &box, &tile);
    totals += box.start[CG_C];
    if (self->layout == CG_CHANNELS_LAST) {
        join_rows(kind, simd, tile.data, count, box.count[CG_C], totals);
        return;
    }
    for (int64_t c = 0; c < box.count[CG_C]; c++) {
        double lanes[LANES] = {0};
        join_rows(kind, simd, cg_tile_moved(simd, tile, CG_C, c).data, tile.strides[CG_C], LANES, lanes);
        for (int lane = 0; lane < LANES; lane++)
            totals[c] = cg_magnitude_join(kind, totals[c], lanes[lane]);
    }
}

static void join_part(const void *context, int64_t part, int worker) {
    (void)worker;
    const cutting *self = context;
    const int64_t channels = self->job->values.shape[CG_C], each = cg_ceil_div(self->boxes, self->parts);
    double *totals = self->totals + part * channels;
    memset(totals, 0, (size_t)channels * sizeof *totals);
    for (int64_t box = part * each; box < cg_min((part + 1) * each, self->boxes) && !cg_interrupted(); box++)
        join_box(self, box, totals);
}

static size_t workspace_of(const cg_magnitudes_job *job) {
    return (size_t)(cutting_of(job).parts * job->values.shape[CG_C]) * sizeof(double);
}

static cg_status run(const cg_magnitudes_job *job, void *workspace) {
    cutting self = cutting_of(job);
    self.totals = workspace;
    const double seconds = ELEMENT_SECONDS * (double)cg_view_count(&job->values);
    cg_parallel_for(cg_parallel_workers(job->queue.threads, seconds), self.parts, join_part, &self);
    const cg_view *result = &job->result;
    const int64_t entries = result->shape[0];
    for (int64_t entry = 0; entry < entries; entry++) {
        double total = 0;
        for (int64_t i = entry; i < self.parts * job->values.shape[CG_C]; i += entries)
            total = cg_magnitude_join(job->kind, total, self.totals[i]);
        cg_scalar_store(result->data, result->dtype, entry * result->strides[0],
                        cg_magnitude_conclusion(job->kind, total));
    }
    return CG_OK;
}

const cg_magnitudes_kernels cg_cpu_magnitudes = {workspace_of, run};
