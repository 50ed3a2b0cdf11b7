/* A tensor as the engines see it: always five axes. */
#ifndef CG_TENSOR_VIEW_H
#define CG_TENSOR_VIEW_H

#include "convgrad.h"

#include <string.h>

enum { CG_N, CG_C, CG_D, CG_H, CG_W, CG_AXES };
enum { CG_MAX_ALIGNMENT = 16, CG_SMALL_PLANE_PIXELS = 512 };

/* Missing spatial axes are the leading ones, with extent 1. An axis of extent 1 has stride 0. */
typedef struct cg_view {
    char *data;        /* NULL while planning */
    cg_dtype dtype;    /* CG_ABSENT for no tensor */
    int32_t alignment; /* bytes that divide `data` in every run, at most CG_MAX_ALIGNMENT */
    int64_t shape[CG_AXES];
    int64_t strides[CG_AXES]; /* in elements; may be zero or negative */
} cg_view;

typedef enum cg_layout { CG_CHANNELS_FIRST, CG_CHANNELS_LAST } cg_layout;

static inline int64_t cg_dtype_bytes(cg_dtype dtype) {
    switch (dtype) {
    case CG_FLOAT64:
    case CG_INT64:
        return 8;
    case CG_FLOAT32:
    case CG_INT32:
        return 4;
    case CG_BFLOAT16:
    case CG_FLOAT16:
        return 2;
    default:
        return 1;
    }
}

static inline bool cg_dtype_is_float(cg_dtype dtype) { return dtype >= CG_FLOAT32 && dtype <= CG_FLOAT16; }

/* The type in which sums over this one are kept. */
static inline cg_dtype cg_dtype_of_sums(cg_dtype dtype) { return dtype == CG_FLOAT64 ? dtype : CG_FLOAT32; }

const char *cg_dtype_name(cg_dtype dtype);

static inline int64_t cg_view_pixels(const cg_view *view) {
    return view->shape[CG_D] * view->shape[CG_H] * view->shape[CG_W];
}

static inline int64_t cg_view_count(const cg_view *view) {
    return view->shape[CG_N] * view->shape[CG_C] * cg_view_pixels(view);
}

static inline int64_t cg_view_bytes(const cg_view *view) {
    return cg_view_count(view) * cg_dtype_bytes(view->dtype);
}

/* Whether the view is of the kind whose layout a GPU changes at the speed of its memory, however rows are
 * aligned: few pixels, each of whole 16-byte packets. */
static inline bool cg_view_has_small_planes(const cg_view *view) {
    const int64_t pixels = cg_view_pixels(view);
    return pixels > 1 && pixels <= CG_SMALL_PLANE_PIXELS &&
           view->shape[CG_C] * cg_dtype_bytes(view->dtype) % CG_MAX_ALIGNMENT == 0;
}

/* Elements from `data` to the one at `index`. */
static inline int64_t cg_view_offset(const cg_view *view, const int64_t index[CG_AXES]) {
    int64_t offset = 0;
    for (int axis = 0; axis < CG_AXES; axis++)
        offset += index[axis] * view->strides[axis];
    return offset;
}

/* Steps `index` through axes `first` and later of `shape`, the last fastest. False once it is back at zero.
 */
static inline bool cg_index_advance(int64_t index[CG_AXES], const int64_t shape[CG_AXES], int first) {
    for (int axis = CG_AXES - 1; axis >= first; axis--) {
        if (++index[axis] < shape[axis])
            return true;
        index[axis] = 0;
    }
    return false;
}

/* Bytes from the lowest element to the end of the highest. */
int64_t cg_view_span(const cg_view *view);

/* Whether the view fills its span in this layout. Some shapes do so in both. */
bool cg_view_is_dense(const cg_view *view, cg_layout layout);

/* The layout that the view is nearest to; `tie` where it has one channel or one pixel. */
cg_layout cg_view_layout(const cg_view *view, cg_layout tie);

/* `data` is NULL or aligned to CG_MAX_ALIGNMENT. */
cg_view cg_view_dense(void *data, cg_dtype dtype, const int64_t shape[CG_AXES], cg_layout layout);

/* Moves `data` by a number of elements. */
void cg_view_advance(cg_view *view, int64_t elements);

/* Keeps `count` positions of an axis, `step` apart, from `start`. */
void cg_view_narrow(cg_view *view, int axis, int64_t start, int64_t count, int64_t step);

/* Whether the same offset finds an element in both, which have one shape. */
static inline bool cg_views_have_same_strides(const cg_view *a, const cg_view *b) {
    return memcmp(a->strides, b->strides, sizeof a->strides) == 0;
}

/* For structs without padding, whose numbers have been stripped. */
static inline bool cg_same_bytes(const void *a, const void *b, size_t bytes) {
    return memcmp(a, b, bytes) == 0;
}

#endif
