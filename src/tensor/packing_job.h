/* From the caller's tensors to a cg_packing. `name` is that of the values, for messages. */
#ifndef CG_TENSOR_PACKING_JOB_H
#define CG_TENSOR_PACKING_JOB_H

#include "tensor/packing.h"
#include "tensor/tensor.h"

/* Both check the tensors, and fill in what those tell of a job that has its operation. */
cg_status cg_packing_of_codes(const cg_tensor *values, const char *name, cg_storage storage,
                              const cg_tensor *codes, cg_site *site, cg_packing *job);
cg_status cg_packing_of_mask(const cg_tensor *values, const char *name, const cg_tensor *mask, cg_site *site,
                             cg_packing *job);

/* `tensor` may be NULL. */
cg_status cg_packing_take_seed(int64_t seed, const cg_tensor *tensor, cg_site *site, cg_packing *job);

#endif
