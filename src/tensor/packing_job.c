#include "tensor/packing_job.h"

#include "base/error.h"
#include "base/integer.h"
#include "tensor/edits.h"
#include "tensor/overlap.h"

static cg_status check_values(const cg_tensor *tensor, const char *name, cg_site *site) {
    if (!tensor)
        return CG_FAIL(CG_INVALID_VALUE, "%s is NULL", name);
    CG_TRY(cg_tensor_check_floats(tensor, name, site));
    if (!cg_tensor_is_dense(tensor))
        return CG_FAIL(CG_INVALID_VALUE, "%s has shape %s with strides %s, but must be dense", name,
                       cg_shape_text(tensor->rank, tensor->shape).text,
                       cg_shape_text(tensor->rank, tensor->strides).text);
    return CG_OK;
}

static cg_status check_codes(const cg_tensor *codes, int64_t bytes, const cg_tensor *values, cg_site *site) {
    if (!codes)
        return CG_FAIL(CG_INVALID_VALUE, "codes is NULL");
    CG_TRY(cg_tensor_check(codes, "codes", site));
    if (codes->dtype != CG_BOOL || cg_tensor_count(codes) != bytes || !cg_tensor_is_dense(codes) ||
        cg_tensors_overlap(codes, values))
        return CG_FAIL(CG_INVALID_VALUE,
                       "codes must be %lld bytes that follow each other, in memory of their own",
                       (long long)bytes);
    return CG_OK;
}

static void describe(const cg_tensor *values, const cg_tensor *codes, cg_packing *job) {
    job->type = (int)values->dtype;
    job->count = cg_tensor_count(values);
    job->blocking = cg_blocking_of(values);
    job->values = values->data;
    job->codes = codes->data;
    job->aligned = ((uintptr_t)job->values | (uintptr_t)job->result) % CG_MAX_ALIGNMENT == 0;
}

cg_status cg_packing_of_codes(const cg_tensor *values, const char *name, cg_storage storage,
                              const cg_tensor *codes, cg_site *site, cg_packing *job) {
    if (cg_packed_bytes(storage, 1) == 0)
        return CG_FAIL(CG_INVALID_VALUE, "storage is %d, but must be CG_PACKED_8, CG_PACKED_4 or CG_PACKED_2",
                       (int)storage);
    CG_TRY(check_values(values, name, site));
    CG_TRY(check_codes(codes, cg_packed_bytes(storage, cg_tensor_count(values)), values, site));
    if ((uintptr_t)codes->data % sizeof(cg_block_levels))
        return CG_FAIL(CG_INVALID_VALUE, "codes must start at a multiple of 8 bytes");
    job->storage = (int)storage;
    describe(values, codes, job);
    return CG_OK;
}

cg_status cg_packing_of_mask(const cg_tensor *values, const char *name, const cg_tensor *mask, cg_site *site,
                             cg_packing *job) {
    CG_TRY(check_values(values, name, site));
    CG_TRY(check_codes(mask, cg_ceil_div(cg_tensor_count(values), CG_BYTE_BITS), values, site));
    describe(values, mask, job);
    return CG_OK;
}

cg_status cg_packing_take_seed(int64_t seed, const cg_tensor *tensor, cg_site *site, cg_packing *job) {
    const int64_t *added = NULL;
    if (tensor)
        CG_TRY(cg_seed_from(tensor, "seed", site, &added));
    job->seed = seed;
    job->added_seed = (const long long *)added;
    return CG_OK;
}
