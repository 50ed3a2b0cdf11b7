/* Packs an activation, or keeps its mask. */
#include "base/error.h"
#include "base/interrupt.h"
#include "plan/registry.h"
#include "tensor/overlap.h"
#include "tensor/packing_job.h"

static cg_status run(const cg_packing *job, const cg_site *site, void *stream) {
    CG_TRY(cg_site_check_bound(site));
    if (job->count == 0)
        return CG_OK;
    const cg_backend *backend = cg_backend_of(site->device);
    CG_TRY(backend->enter(site->device.index));
    const cg_status status =
        backend->pack(&(cg_queue){site->device, backend->threads(0), .stream = stream}, job);
    backend->leave();
    return status == CG_OK ? cg_interrupt_status() : status;
}

cg_status cg_pack(const cg_tensor *tensor, cg_storage storage, int64_t seed, const cg_tensor *seed_tensor,
                  const cg_tensor *codes, void *stream) {
    cg_site site = {0};
    cg_packing job = {CG_PACK};
    CG_TRY(cg_packing_of_codes(tensor, "tensor", storage, codes, &site, &job));
    CG_TRY(cg_packing_take_seed(seed, seed_tensor, &site, &job));
    return run(&job, &site, stream);
}

cg_status cg_unpack(const cg_tensor *codes, cg_storage storage, const cg_tensor *result, void *stream) {
    cg_site site = {0};
    cg_packing job = {CG_UNPACK, .result = result ? result->data : NULL};
    CG_TRY(cg_packing_of_codes(result, "out", storage, codes, &site, &job));
    return run(&job, &site, stream);
}

static cg_status check_factors(const cg_tensor *factors, const char *name, const cg_tensor *result,
                               cg_site *site) {
    if (!factors)
        return CG_FAIL(CG_INVALID_VALUE, "%s is NULL; give both scale and shift, or neither", name);
    CG_TRY(cg_tensor_check_floats(factors, name, site));
    if (factors->dtype != CG_FLOAT32 || factors->rank != 1 || result->rank < 2 ||
        factors->shape[0] != result->shape[1] || !cg_tensor_is_dense(factors))
        return CG_FAIL(CG_INVALID_VALUE,
                       "%s must be a dense float32 vector with an entry for each channel of out", name);
    return CG_OK;
}

cg_status cg_unpack_relu(const cg_tensor *codes, cg_storage storage, const cg_tensor *mask,
                         const cg_tensor *scale, const cg_tensor *shift, const cg_tensor *result,
                         void *stream) {
    cg_site site = {0};
    if (!result)
        return CG_FAIL(CG_INVALID_VALUE, "out is NULL");
    cg_packing job = {CG_UNPACK, .result = result->data}, of_mask = {0};
    CG_TRY(cg_packing_of_codes(result, "out", storage, codes, &site, &job));
    CG_TRY(cg_packing_of_mask(result, "out", mask, &site, &of_mask));
    job.mask = of_mask.codes;
    site.result = result;
    if (scale || shift) {
        CG_TRY(check_factors(scale, "scale", result, &site));
        CG_TRY(check_factors(shift, "shift", result, &site));
        job.scale = scale->data;
        job.shift = shift->data;
        job.channels = result->shape[1];
        job.channel_stride = job.channels > 1 ? result->strides[1] : 1;
    }
    return run(&job, &site, stream);
}

cg_status cg_mask_save(const cg_tensor *output, double ceiling, const cg_tensor *codes, void *stream) {
    cg_site site = {0};
    cg_packing job = {CG_SAVE_MASK, .number = ceiling};
    CG_TRY(cg_packing_of_mask(output, "output", codes, &site, &job));
    return run(&job, &site, stream);
}

cg_status cg_mask_apply(const cg_tensor *codes, double slope, const cg_tensor *grad_output,
                        const cg_tensor *result, void *stream) {
    cg_site site = {0};
    cg_packing job = {CG_APPLY_MASK, .number = slope};
    CG_TRY(cg_packing_of_mask(result, "out", codes, &site, &job));
    job.result = result->data;
    site.result = result;
    CG_TRY(cg_packing_of_mask(grad_output, "grad_output", codes, &site, &job));
    bool alike = result->dtype == grad_output->dtype && result->rank == grad_output->rank;
    for (int axis = 0; alike && axis < result->rank; axis++)
        alike = result->shape[axis] == grad_output->shape[axis] &&
                (result->shape[axis] < 2 || result->strides[axis] == grad_output->strides[axis]);
    if (!alike)
        return CG_FAIL(CG_INVALID_VALUE, "out must have the type, shape and strides of grad_output");
    return run(&job, &site, stream);
}
