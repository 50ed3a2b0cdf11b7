/* A view with the edits that make it a lazy operand. */
#ifndef CG_TENSOR_OPERAND_H
#define CG_TENSOR_OPERAND_H

#include "tensor/coefficient.h"
#include "tensor/packing.h"
#include "tensor/view.h"

typedef struct cg_coefficient {
    int64_t kind;  /* CG_COEFFICIENT_NONE, _NUMBER, _ARRAY or _OFFSET */
    double number; /* may change between runs of a plan */
    cg_view array; /* the operand's shape, stride 0 where it broadcasts; floats or CG_BOOL */
} cg_coefficient;

typedef enum cg_selection_kind {
    CG_SELECTION_ALL,
    CG_SELECTION_RANGE,
    CG_SELECTION_MASK,
    CG_SELECTION_INDICES
} cg_selection_kind;

/* The chosen positions of one axis, as a list of `count` entries:
 *
 *   CG_SELECTION_RANGE    entry j is start + j * step; the step may be negative
 *   CG_SELECTION_INDICES  entry j is data[j * step], plus `extent` if negative; one still outside is ignored
 *   CG_SELECTION_MASK     entry j is j where data[j * step] is not zero
 *
 * Entries count along the caller's whole axis, on which the view's position 0 is `origin`. Like `data`, that
 * is known only when running. */
typedef struct cg_selection {
    cg_selection_kind kind;
    cg_dtype dtype;
    const char *data; /* on the problem's device; NULL while planning */
    int64_t start, step, count;
    int64_t origin, extent;
} cg_selection;

/* The steps of an edit after its scale and shift, apart from their coefficients. They are stochastic if there
 * is a CG_INDEX. The slope and the seed may change between runs of a plan. */
typedef struct cg_nonlinear {
    int32_t activation, grid;
    double slope;
    int64_t seed;
    const int64_t *added_seed; /* on the problem's device; may be NULL */
} cg_nonlinear;

/* Stands for the edit of its view's elements where every axis's selection holds, and for zero elsewhere.
 * tensor/scalar.c defines the edit. Windows are mostly folded into the view: a spatial selection is left only
 * where that cannot be done, and is then a CG_SELECTION_RANGE. */
typedef struct cg_operand {
    cg_view view;
    cg_coefficient coefficients[CG_COEFFICIENTS];
    cg_nonlinear nonlinear;

    /* A cg_storage. Unless it is plain, the view's memory does not exist: an element's offset from `codes` in
     * that memory is the offset of its code. */
    int64_t storage;
    const char *codes;
    cg_blocking blocking; /* if they are packed */

    cg_selection selections[CG_AXES];
} cg_operand;

/* What an operand asks of the code that reads it. A family lists those that it applies. */
enum {
    CG_EDIT_PER_PLANE = 1,       /* a scale and shift, each the same for all pixels of a sample's channel */
    CG_EDIT_PER_PIXEL = 2,       /* any other scale and shift */
    CG_EDIT_PLANE_SELECTION = 8, /* of samples or channels */
    CG_EDIT_WINDOW = 16,
    CG_EDIT_RECTIFIER = 32, /* ReLU, ReLU6 or leaky ReLU, which are cheap enough to repeat */
    CG_EDIT_COSTLY = 4,     /* another activation, a threshold, a grid, or storage in codes */

    CG_EDIT_NONLINEAR = CG_EDIT_RECTIFIER | CG_EDIT_COSTLY,
    CG_EDIT_COEFFICIENTS = CG_EDIT_PER_PLANE | CG_EDIT_PER_PIXEL,
    CG_EDIT_SELECTIONS = CG_EDIT_PLANE_SELECTION | CG_EDIT_WINDOW
};

unsigned cg_operand_edits(const cg_operand *operand);

static inline bool cg_operand_is_plain(const cg_operand *operand) { return cg_operand_edits(operand) == 0; }

/* Whether an element that is chosen may differ from the one in memory. */
static inline bool cg_operand_changes_values(const cg_operand *operand) {
    return cg_operand_edits(operand) & ~(unsigned)CG_EDIT_SELECTIONS;
}

static inline bool cg_operand_has_selections(const cg_operand *operand) {
    return cg_operand_edits(operand) & CG_EDIT_SELECTIONS;
}

static inline bool cg_operand_is_costly(const cg_operand *operand) {
    return operand->storage || operand->nonlinear.activation > CG_LEAKY_RELU || operand->nonlinear.grid ||
           operand->coefficients[CG_THRESHOLD].kind;
}

static inline bool cg_operand_is_nonlinear(const cg_operand *operand) {
    return operand->nonlinear.activation || cg_operand_is_costly(operand);
}

static inline bool cg_operand_is_stochastic(const cg_operand *operand) {
    return operand->coefficients[CG_INDEX].kind != CG_COEFFICIENT_NONE;
}

/* The whole seed. It reads memory, so it serves CPU problems only. */
static inline uint64_t cg_operand_seed(const cg_operand *operand) {
    const cg_nonlinear *own = &operand->nonlinear;
    return (uint64_t)own->seed + (own->added_seed ? (uint64_t)*own->added_seed : 0);
}

/* The offset of the code of the element at this address of its view. */
static inline int64_t cg_operand_code_offset(const cg_operand *operand, const char *element) {
    return (int64_t)((uintptr_t)element - (uintptr_t)operand->codes) / cg_dtype_bytes(operand->view.dtype);
}

/* The same selections of other values, which have been edited already. */
cg_operand cg_operand_over(const cg_operand *operand, cg_view values);

/* Tells an array that is per plane from one that is not. */
cg_coefficient_kind cg_coefficient_kind_of(const cg_coefficient *coefficient);

/* For a coefficient that is no array: its value, which is the neutral one if it is not given. */
static inline double cg_coefficient_number(const cg_operand *operand, int which) {
    const cg_coefficient *coefficient = &operand->coefficients[which];
    return coefficient->kind != CG_COEFFICIENT_NONE ? coefficient->number : CG_NEUTRAL(which);
}

enum { CG_OPERAND_VIEWS = 1 + CG_COEFFICIENTS };

/* Lists its view and its coefficients', absent ones too. */
void cg_operand_views(cg_operand *operand, cg_view *views[CG_OPERAND_VIEWS]);

/* The position in the view of entry `j`, which may lie outside the view; negative for an entry that a mask
 * leaves out. Reads `data`, so it serves CPU problems only, as does cg_selection_holds. */
int64_t cg_selection_entry(const cg_selection *selection, int64_t j);
bool cg_selection_holds(const cg_selection *selection, int64_t position);

/* How many of a view's `length` positions a selection can hold at most. */
int64_t cg_selection_bound(const cg_selection *selection, int64_t length);

/* cg_view_narrow for the view and its edits. A step other than 1 needs an axis without a selection. */
void cg_operand_narrow(cg_operand *operand, int axis, int64_t start, int64_t count, int64_t step);

#endif
