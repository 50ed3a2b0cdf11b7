/* From the caller's tensor and edits to an operand. */
#ifndef CG_TENSOR_EDITS_H
#define CG_TENSOR_EDITS_H

#include "tensor/operand.h"
#include "tensor/tensor.h"

/* The names of an operand and its parts, for messages. */
typedef struct cg_operand_names {
    const char *tensor, *scale, *shift, *channels, *samples, *window, *threshold, *step, *seed;
} cg_operand_names;

#define CG_OPERAND_NAMES(name)                                                                               \
    {name,                                                                                                   \
     name "'s scale",                                                                                        \
     name "'s shift",                                                                                        \
     name "'s channels",                                                                                     \
     name "'s samples",                                                                                      \
     name "'s window",                                                                                       \
     name "'s threshold",                                                                                    \
     name "'s step",                                                                                         \
     name "'s seed"}

cg_status cg_activation_check(cg_activation activation, double negative_slope);

/* Leaves `place` alone if the tensor is absent. */
cg_status cg_seed_from(const cg_tensor *seed, const char *name, cg_site *site, const int64_t **place);

/* The memory that an operand reads, as a tensor, for one that cg_operand_check has passed. */
cg_tensor cg_operand_memory(const cg_tensor *tensor, const cg_edits *edits);

/* Whether one of the tensors of checked `edits` (NULL for none) shares memory with `other`. */
bool cg_edits_overlap(const cg_edits *edits, const cg_tensor *other);

/* Of a dense tensor, once it is packed. */
cg_blocking cg_blocking_of(const cg_tensor *tensor);

/* cg_tensor_check_floats for a tensor that `edits` (NULL for none) may tell is held in codes. */
cg_status cg_operand_check(const cg_tensor *tensor, const cg_edits *edits, const char *name, cg_site *site);

/* Checks `edits` (NULL for none) against a checked tensor. Windows become spatial selections. */
cg_status cg_operand_from(const cg_tensor *tensor, const cg_edits *edits, bool batched,
                          const cg_operand_names *names, cg_site *site, cg_operand *operand);

#endif
