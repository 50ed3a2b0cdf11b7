#include "engines/cpu/pack/epilogue.h"

#include "base/error.h"
#include "base/integer.h"
#include "engines/cpu/pack/copy.h"
#include "engines/cpu/threads/parallel.h"

enum { TASK_ELEMENTS = 1 << 15 };

static const double SECONDS_PER_BYTE = 2e-10;

/* Rows run along `axis`, and a task takes `task_rows` of them. */
typedef struct job {
    cg_view result, output;
    int axis;
    bool negative_passes;
    int64_t rows, task_rows;
} job;

/* An output is at most 0 if it is zero, or has the sign bit and is no NaN. So no type needs converting. */
#define DEFINE_MASK(name, bits, infinity)                                                                    \
    static inline bool name##_passes(bits output, bool negative_passes) {                                    \
        const bits sign = (bits)1 << (8 * sizeof(bits) - 1);                                                 \
        return output != 0 && (bits)(output - sign) > (negative_passes ? 0 : (infinity));                    \
    }                                                                                                        \
    static void name(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count,      \
                     bool negative_passes) {                                                                 \
        typedef bits element __attribute__((may_alias));                                                     \
        element *values = (element *)to;                                                                     \
        const element *outputs = (const element *)from;                                                      \
        if (to_stride == 1 && from_stride == 1) {                                                            \
            for (int64_t i = 0; i < count; i++)                                                              \
                values[i] &= (bits)(0 - (bits)name##_passes(outputs[i], negative_passes));                   \
        } else {                                                                                             \
            for (int64_t i = 0; i < count; i++)                                                              \
                values[i * to_stride] &=                                                                     \
                    (bits)(0 - (bits)name##_passes(outputs[i * from_stride], negative_passes));              \
        }                                                                                                    \
    }

DEFINE_MASK(mask_float32, uint32_t, 0x7f800000U)
DEFINE_MASK(mask_float64, uint64_t, UINT64_C(0x7ff0000000000000))
DEFINE_MASK(mask_bfloat16, uint16_t, 0x7f80U)
DEFINE_MASK(mask_float16, uint16_t, 0x7c00U)

static void mask_rows(const void *context, int64_t task, int worker) {
    static void (*const masks[])(char *, int64_t, const char *, int64_t, int64_t,
                                 bool) = {[CG_FLOAT32] = mask_float32,
                                          [CG_FLOAT64] = mask_float64,
                                          [CG_BFLOAT16] = mask_bfloat16,
                                          [CG_FLOAT16] = mask_float16};
    (void)worker;
    const job *self = context;
    const cg_view *result = &self->result, *output = &self->output;
    const int64_t bytes = cg_dtype_bytes(result->dtype);
    for (int64_t row = task * self->task_rows; row < cg_min((task + 1) * self->task_rows, self->rows);
         row++) {
        int64_t index[CG_AXES] = {0}, rest = row;
        for (int axis = CG_AXES - 1; axis >= 0; axis--) {
            if (axis != self->axis) {
                index[axis] = rest % result->shape[axis];
                rest /= result->shape[axis];
            }
        }
        masks[result->dtype](result->data + cg_view_offset(result, index) * bytes,
                             result->strides[self->axis],
                             output->data + cg_view_offset(output, index) * bytes,
                             output->strides[self->axis], result->shape[self->axis], self->negative_passes);
    }
}

/* Takes into the rows every axis that continues them in both views. */
static void lengthen_rows(job *self) {
    cg_view *result = &self->result, *output = &self->output;
    const int inner = self->axis;
    for (int axis = CG_AXES - 1; axis >= 0; axis--) {
        const int64_t length = result->shape[inner];
        if (axis != inner && length < TASK_ELEMENTS &&
            result->strides[axis] == result->strides[inner] * length &&
            output->strides[axis] == output->strides[inner] * length) {
            result->shape[inner] *= result->shape[axis];
            result->shape[axis] = 1;
        }
    }
}

cg_status cg_cpu_apply_epilogue(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps) {
    const cg_view *residual = &steps->images[CG_LATE_RESIDUAL], *output = &steps->images[CG_LATE_RELU_OUTPUT];
    if (residual->dtype != CG_ABSENT)
        CG_TRY(cg_cpu_copy(queue, &(cg_copy){*result, {*residual}, .accumulate = true}));
    if (output->dtype == CG_ABSENT || queue->dry_run)
        return CG_OK;
    job self = {*result, *output, cg_view_layout(result, CG_CHANNELS_FIRST) == CG_CHANNELS_LAST ? CG_C : CG_W,
                steps->negative_passes != 0};
    lengthen_rows(&self);
    const int64_t length = self.result.shape[self.axis];
    self.rows = cg_view_count(result) / length;
    self.task_rows = cg_ceil_div(TASK_ELEMENTS, length);
    cg_parallel_for(cg_parallel_workers(queue->threads, SECONDS_PER_BYTE * (double)cg_view_bytes(result)),
                    cg_ceil_div(self.rows, self.task_rows), mask_rows, &self);
    return CG_OK;
}
