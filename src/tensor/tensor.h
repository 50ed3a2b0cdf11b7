/* Checks of the caller's tensors, and their conversion to views. `name` is the argument's, for messages. */
#ifndef CG_TENSOR_TENSOR_H
#define CG_TENSOR_TENSOR_H

#include "tensor/view.h"

/* Bounds that keep all arithmetic on sizes within 64 bits. */
#define CG_MAX_ELEMENTS ((int64_t)1 << 48)
#define CG_MAX_GEOMETRY ((int64_t)INT32_MAX)

/* Returned by value, to be printed within the same expression. */
typedef struct cg_text {
    char text[144];
} cg_text;

cg_text cg_shape_text(int rank, const int64_t *shape);
cg_text cg_device_text(cg_device device);

int64_t cg_tensor_count(const cg_tensor *tensor);

static inline bool cg_tensors_have_one_shape(const cg_tensor *a, const cg_tensor *b) {
    return a->rank == b->rank && cg_same_bytes(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t));
}

/* Checks rank and shape alone. */
cg_status cg_tensor_check_shape(const cg_tensor *tensor, const char *name);

/* Where a call's tensors must be, and whether they have been given memory so far. */
typedef struct cg_site {
    cg_device device;
    const char *owner;       /* the argument that set `device` */
    const char *unbound;     /* the first argument with elements but no data; NULL if none */
    const cg_tensor *result; /* set once it is checked: no tensor checked later may overlap it */
} cg_site;

/* For a call that is about to run: each tensor with elements must have data. */
cg_status cg_site_check_bound(const cg_site *site);

/* Checks a tensor that is read or written. The first one sets the site's device. */
cg_status cg_tensor_check(const cg_tensor *tensor, const char *name, cg_site *site);

/* Likewise, for one that must hold floats. */
cg_status cg_tensor_check_floats(const cg_tensor *tensor, const char *name, cg_site *site);

/* Checks a tensor to be written, and makes it the site's result. */
cg_status cg_tensor_check_result(const cg_tensor *tensor, const char *name, cg_site *site);

/* The view's axis for a tensor's. */
static inline int cg_view_axis(int axis, int rank, bool batched) {
    const int leading = batched ? 2 : 1;
    return axis < leading ? axis + 2 - leading : axis + CG_AXES - rank;
}

cg_view cg_tensor_view(const cg_tensor *tensor, bool batched);

/* A view with a shape and nothing else. */
cg_view cg_tensor_outline(const cg_tensor *tensor, bool batched);

#endif
