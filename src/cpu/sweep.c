/* The forward and data passes. The weights are packed once, for all threads. A task then takes one tile of
 * the result: for each block of source channels it packs the source, halo included, and multiplies with the
 * tile's pixels as rows and the taps as runs. Each result is summed by one task, in a fixed order. */
#include <math.h>

#include "cpu/pack.h"
#include "cpu/parallel.h"
#include "cpu/passes.h"

/* The weights that one kernel call goes through again for each block of rows. */
enum { CALL_BYTES = 160 << 10, CALL_TERMS = 1024 };

static const double CYCLES_PER_TASK = 300, CYCLES_PER_PACKED_WEIGHT = 1, CYCLES_PER_FETCHED_WEIGHT = 0.3;

/* A panel of packed weights holds its bias, then its blocks of filters. */
static int64_t panel_size(const cg_pairing *p) { return p->panel_width * (1 + p->taps * p->source_bound); }

static int64_t taps_per_call(const cg_pairing *p, int64_t channels) {
    return cg_max(cg_min(CALL_BYTES / (p->panel_width * p->simd->bytes), CALL_TERMS) / channels, 1);
}

static int64_t cells_per_row(const cg_pairing *p) { return p->lanes == CG_LANES_PIXELS ? p->simd->lanes : 1; }

bool cg_sweep_model(cg_schedule *s, const cg_problem *problem) {
    (void)problem;
    const cg_tiling *t = &s->tiling;
    const cg_pairing *p = &t->pairing;
    const int64_t weights = p->units * p->panels * panel_size(p), rows = t->cells / cells_per_row(p);
    s->tasks = t->tiles * t->counts[CG_CUT_PANELS] * t->counts[CG_CUT_UNITS];
    s->bytes[CG_FILTERS] = weights * p->simd->bytes;
    s->bytes[CG_ROWS] = rows * (int64_t)sizeof(cg_offsets);

    const double taps = (double)p->taps / (double)p->phases, channels = (double)t->sizes[CG_C];
    const double calls = fmax(1, ceil(taps / (double)taps_per_call(p, t->sizes[CG_C])));
    const double panels = (double)(t->sizes[CG_CUT_PANELS] * t->sizes[CG_CUT_UNITS]);
    const double phase = 2 * (double)rows + CYCLES_PER_TASK +
                         panels * (calls * cg_product_cycles(p, (double)rows, taps / calls, channels) +
                                   taps * channels * (double)p->panel_width * CYCLES_PER_FETCHED_WEIGHT);
    const double block = cg_source_cycles(t) + (double)p->phases * phase;
    s->cycles = (double)s->tasks * (CYCLES_PER_TASK + (double)t->counts[CG_C] * block + cg_dense_cycles(t));
    s->serial_cycles = (double)weights * CYCLES_PER_PACKED_WEIGHT / s->workers;
    return t->sizes[CG_C] <= CALL_TERMS;
}

static char *packed_bias(const cg_job *job, int64_t unit, int64_t panel) {
    const cg_pairing *p = job->pairing;
    return (char *)cg_job_region(job, CG_FILTERS, 0) +
           (unit * p->panels + panel) * panel_size(p) * p->simd->bytes;
}

static char *packed_filters(const cg_job *job, int64_t unit, int64_t panel, int64_t block) {
    const cg_pairing *p = job->pairing;
    return packed_bias(job, unit, panel) +
           (1 + block * job->tiling->sizes[CG_C] * p->taps) * p->panel_width * p->simd->bytes;
}

static void pack_weights(const void *context, int64_t index, int worker) {
    (void)worker;
    const cg_job *job = context;
    const int64_t blocks = job->tiling->counts[CG_C], panels = job->pairing->panels;
    const int64_t block = index % blocks, panel = index / blocks % panels, unit = index / blocks / panels;
    const cg_filters filters = {cg_job_block(job, unit, 1, block), cg_job_panels(job, unit, 1, panel, 1),
                                packed_filters(job, unit, panel, block)};
    cg_pack_filters(job->pairing, &job->problem->w, &filters);
    if (block == 0 && job->problem->bias.dtype != CG_ABSENT)
        cg_pack_bias(job->pairing, &job->problem->bias, &filters.dense, packed_bias(job, unit, panel));
}

typedef struct task {
    const cg_job *job;
    int worker;
    cg_site site;
    int64_t unit, units, panel, block;
    cg_channels source_channels, dense_channels;
    cg_tile source, dense;
} task;

static int64_t list_rows(const task *k, int64_t phase, cg_offsets *rows) {
    cg_lines lines = {.starts = cg_job_region(k->job, CG_LINES, k->worker)};
    cg_site_lines(k->job->tiling, &k->site, phase, &k->source, &k->dense, &lines);
    const int64_t cells = cells_per_row(k->job->pairing);
    int64_t count = 0;
    for (int64_t line = 0; line < lines.count; line++) {
        cg_offsets row = lines.starts[line];
        for (int64_t cell = 0; cell < lines.length; cell += cells) {
            rows[count++] = row;
            row = (cg_offsets){row.a + cells * lines.step.a, row.other + cells * lines.step.other};
        }
    }
    return count;
}

/* Even without taps there is one call, which stores the bias or zeros. */
static void multiply_panel(const task *k, cg_product product, int64_t columns) {
    const cg_pairing *p = k->job->pairing;
    const int64_t most = taps_per_call(p, cg_max(product.length, 1));
    const int64_t per_call = cg_ceil_div(product.run_count, cg_max(cg_ceil_div(product.run_count, most), 1));
    int64_t left = product.run_count;
    do {
        product.run_count = cg_min(left, per_call);
        p->simd->multiply[p->lanes][columns - 1](&product);
        product.runs += product.run_count;
        product.add = true;
        left -= product.run_count;
    } while (left > 0);
}

static void multiply_phase(const task *k, int64_t phase) {
    const cg_job *job = k->job;
    const cg_pairing *p = job->pairing;
    const int64_t channels = k->source_channels.count, bytes = p->simd->bytes;
    cg_offsets *rows = cg_job_region(job, CG_ROWS, k->worker), *taps = cg_job_region(job, CG_TAPS, k->worker);
    cg_product product = {.rows = rows,
                          .row_count = list_rows(k, phase, rows),
                          .runs = taps,
                          .run_count = channels ? cg_site_taps(job->tiling, &k->site, phase, &k->source,
                                                               channels * p->panel_width, taps)
                                                : 0,
                          .length = channels,
                          .a_step = p->unit_groups * k->source.strides[CG_C],
                          .b_step = p->panel_width,
                          .c_step = p->unit_groups * p->column_channels * k->dense.strides[CG_C],
                          .add = k->block > 0};
    const int64_t columns = cg_ceil_div(k->dense_channels.count, p->column_channels);
    for (int64_t unit = 0; unit < k->units; unit++) {
        const cg_tile dense =
            cg_tile_moved(p->simd, k->dense, CG_C, unit * p->unit_groups * k->dense_channels.count);
        product.a = k->source.data + unit * channels * product.a_step * bytes;
        for (int64_t column = 0, panel = k->panel; column < columns; column += p->panel_columns, panel++) {
            product.b = packed_filters(job, k->unit + unit, panel, k->block);
            product.bias =
                job->problem->bias.dtype == CG_ABSENT ? NULL : packed_bias(job, k->unit + unit, panel);
            product.c = dense.data + column * product.c_step * bytes;
            multiply_panel(k, product, cg_min(columns - column, p->panel_columns));
        }
    }
}

static void sweep_tile(const void *context, int64_t index, int worker) {
    const cg_job *job = context;
    const cg_tiling *t = job->tiling;
    const int64_t part = index / t->tiles;
    task k = {job, worker, cg_tiling_site(t, index % t->tiles),
              .unit = part / t->counts[CG_CUT_PANELS] * t->sizes[CG_CUT_UNITS],
              .panel = part % t->counts[CG_CUT_PANELS] * t->sizes[CG_CUT_PANELS]};
    k.units = cg_min(t->sizes[CG_CUT_UNITS], job->pairing->units - k.unit);
    k.dense_channels = cg_job_panels(job, k.unit, k.units, k.panel, t->sizes[CG_CUT_PANELS]);
    char *scratch = cg_job_region(job, CG_DENSE_TILE, worker);
    k.dense = cg_result_tile(t, &k.site, job->problem, &k.dense_channels, scratch);
    const bool chosen = cg_sample_is_chosen(job->problem, k.site.first[CG_N]);
    for (k.block = 0; k.block < t->counts[CG_C]; k.block++) {
        k.source_channels = chosen ? cg_job_block(job, k.unit, k.units, k.block) : (cg_channels){0};
        if (k.source_channels.count > 0)
            k.source = cg_pack_source(t, &k.site, &job->source, &k.source_channels,
                                      cg_job_region(job, CG_SOURCE_TILE, worker));
        else if (k.block == 0)
            k.source = k.dense; /* never read */
        else
            break;
        for (int64_t phase = 0; phase < job->pairing->phases; phase++)
            multiply_phase(&k, phase);
    }
    if (k.dense.data == scratch)
        cg_unpack_dense(t, &k.site, job->problem, &k.dense_channels, &k.dense);
}

void cg_sweep_run(const cg_job *job) {
    const cg_schedule *s = job->schedule;
    const int packers = cg_parallel_workers(s->workers, cg_seconds_of(s->serial_cycles * s->workers));
    cg_parallel_for(packers, job->pairing->units * job->pairing->panels * job->tiling->counts[CG_C],
                    pack_weights, job);
    cg_parallel_for(s->workers, s->tasks, sweep_tile, job);
}
