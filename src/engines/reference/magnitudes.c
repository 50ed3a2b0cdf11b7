#include "engines/reference/operations.h"

static cg_status run(const cg_magnitudes_job *job, void *workspace) {
    (void)workspace;
    const cg_view *result = &job->result;
    for (int64_t entry = 0; entry < result->shape[0]; entry++) {
        cg_view own = job->values;
        if (!cg_magnitudes_join_channels(job))
            cg_view_narrow(&own, CG_C, entry, 1, 1);
        int64_t index[CG_AXES] = {0};
        double total = 0;
        do {
            const double value = cg_scalar_load(own.data, own.dtype, cg_view_offset(&own, index));
            total = cg_magnitude_join(job->kind, total, cg_magnitude_term(job->kind, value));
        } while (cg_index_advance(index, own.shape, 0));
        cg_scalar_store(result->data, result->dtype, entry * result->strides[0],
                        cg_magnitude_conclusion(job->kind, total));
    }
    return CG_OK;
}

const cg_magnitudes_kernels cg_reference_magnitudes = {NULL, run};
