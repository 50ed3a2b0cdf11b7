#include "engines/cpu/pack/codes.h"

#include "base/integer.h"
#include "engines/cpu/pack/tile.h"
#include "engines/cpu/threads/parallel.h"
#include "tensor/packing.h"

/* The last block row has up to twice the rows of the others. */
enum { TASK_COLUMNS = 16, TASK_ELEMENTS = 2 * TASK_COLUMNS * CG_BLOCK_ELEMENTS };

static const double ELEMENT_SECONDS = 3e-9;

/* Floats are widened in place, from the last one on, and narrowed from the first. */
typedef union task_values {
    double wide[TASK_ELEMENTS];
    float narrow[TASK_ELEMENTS];
} task_values;

static cg_view rows_of(const cg_packing *job, const void *data, int64_t columns) {
    return cg_view_dense((void *)data, (cg_dtype)job->type,
                         (int64_t[]){1, 1, 1, job->count / columns, columns}, CG_CHANNELS_FIRST);
}

static void read_values(const cg_packing *job, int64_t columns, const cg_box *box, task_values *values) {
    const cg_simd *simd = cg_simd_for((cg_dtype)job->type);
    cg_tile_read(simd, &(cg_operand){rows_of(job, job->values, columns)}, box,
                 &(cg_tile){(char *)values, .strides[CG_H] = box->count[CG_W], 1});
    for (int64_t i = box->count[CG_H] * box->count[CG_W] - 1; simd->dtype == CG_FLOAT32 && i >= 0; i--)
        values->wide[i] = values->narrow[i];
}

static cg_block_levels levels_of(const cg_packing *job, const double *values, int64_t count, int64_t step) {
    cg_extremes extremes = cg_no_extremes();
    for (int64_t i = 0; i < count; i++)
        extremes = cg_extremes_merge(extremes, cg_extremes_of((float)values[i * step]));
    return cg_levels_of(extremes, job->storage);
}

static void find_levels(const void *context, int64_t task, int worker) {
    (void)worker;
    const cg_packing *job = context;
    const int64_t columns = job->blocking.columns, parts = cg_ceil_div(columns, TASK_COLUMNS),
                  top = task / parts * CG_BLOCK_ELEMENTS, left = task % parts * TASK_COLUMNS,
                  rows = cg_block_row_height(job, task / parts), width = cg_min(columns - left, TASK_COLUMNS);
    task_values values;
    read_values(job, columns, &(cg_box){{0, 0, 0, top, left}, {1, 1, 1, rows, width}, {1, 1, 1, 1, 1}},
                &values);
    for (int64_t i = 0; i < width; i++)
        cg_packing_table(job)[cg_block_at(job->blocking, top, left + i)] =
            levels_of(job, values.wide + i, rows, width);
}

static void pack_slot(const cg_packing *job, int64_t first, const double *values, int64_t count) {
    const int64_t slot = first / CG_BLOCK_ELEMENTS, bytes = cg_block_code_bytes(job->storage);
    cg_block_levels *table = cg_packing_table(job);
    if (job->blocking.columns == 1)
        table[slot] = levels_of(job, values, count, 1);
    else if (slot >= job->blocking.block_rows * job->blocking.columns)
        table[slot] = (cg_block_levels){0};
    const cg_noise_key key = cg_packing_key(job);
    const int bits = cg_code_bits(job->storage);
    unsigned char codes[CG_BLOCK_ELEMENTS] = {0};
    unsigned draw = 0;
    for (int i = 0; i < count; i++) {
        if (i % CG_OCTET == 0)
            draw = cg_noise(key, (uint64_t)(first + i) / CG_OCTET);
        codes[i * bits / CG_BYTE_BITS] |=
            cg_encode((float)values[i], table[cg_block_of(job->blocking, first + i)], job->storage,
                      cg_fraction_noise(draw, i % CG_OCTET))
            << i * bits % CG_BYTE_BITS;
    }
    memcpy(job->codes + slot * bytes, codes, (size_t)bytes);
}

static void do_task(const void *context, int64_t task, int worker) {
    (void)worker;
    const cg_packing *job = context;
    const int64_t first = task * TASK_ELEMENTS, count = cg_min(job->count - first, TASK_ELEMENTS);
    const cg_simd *simd = cg_simd_for((cg_dtype)job->type);
    const bool narrow = simd->dtype == CG_FLOAT32;
    const cg_view result = rows_of(job, job->result, job->count);
    const cg_box box = {.start[CG_W] = first, .count = {1, 1, 1, 1, count}, .step = {1, 1, 1, 1, 1}};
    task_values values;
    const cg_tile tile = {(char *)&values, .strides[CG_W] = 1};
    if (job->operation == CG_UNPACK) {
        for (int64_t i = 0; i < count; i++) {
            float value = cg_decode(job->codes, job->blocking, first + i, job->storage);
            if (job->mask)
                value = cg_relu_output_at(job, first + i, value, cg_least_kept(job->type == CG_FLOAT16));
            if (narrow)
                values.narrow[i] = value;
            else
                values.wide[i] = value;
        }
        cg_tile_write(simd, &result, &box, &tile, false);
        return;
    }
    read_values(job, job->count, &box, &values);

    unsigned char *mask = job->codes + first / CG_BYTE_BITS;
    if (job->operation == CG_PACK) {
        for (int64_t i = 0; i < count; i += CG_BLOCK_ELEMENTS)
            pack_slot(job, first + i, values.wide + i, cg_min(count - i, CG_BLOCK_ELEMENTS));
    } else if (job->operation == CG_SAVE_MASK) {
        memset(mask, 0, (size_t)cg_ceil_div(count, CG_BYTE_BITS));
        for (int64_t i = 0; i < count; i++)
            mask[i / CG_BYTE_BITS] |= (unsigned)cg_passes(values.wide[i], job->number) << i % CG_BYTE_BITS;
    } else {
        const double slope = narrow ? (float)job->number : job->number;
        for (int64_t i = 0; i < count; i++)
            values.wide[i] =
                cg_masked(mask[i / CG_BYTE_BITS] >> i % CG_BYTE_BITS & 1U, slope, values.wide[i]);
        for (int64_t i = 0; narrow && i < count; i++)
            values.narrow[i] = (float)values.wide[i];
        cg_tile_write(simd, &result, &box, &tile, false);
    }
}

cg_status cg_cpu_pack(const cg_queue *queue, const cg_packing *job) {
    if (queue->dry_run)
        return CG_OK;
    const int workers = cg_parallel_workers(queue->threads, ELEMENT_SECONDS * (double)job->count);
    if (job->operation == CG_PACK && job->blocking.columns > 1)
        cg_parallel_for(workers, job->blocking.block_rows * cg_ceil_div(job->blocking.columns, TASK_COLUMNS),
                        find_levels, job);
    cg_parallel_for(workers, cg_ceil_div(job->count, TASK_ELEMENTS), do_task, job);
    return CG_OK;
}
