/* A case made real: its tensors on the device, and the cg_conv that refers to them. */
#ifndef TESTS_CALL_H
#define TESTS_CALL_H

#include "array.h"
#include "case.h"

enum { LARGEST_VALUE = 3 }; /* in magnitude, of any tensor's data */

/* Part of an axis. */
typedef struct selection {
    array values;     /* the mask or indices that the library is given, if any */
    bool *holds;      /* for each position of the axis */
    int64_t *entries; /* the positions in the order given, repeats included */
    int64_t count;
} selection;

/* input or grad_output. What its edits leave out holds NaN, in the scale and shift too. */
typedef struct operand {
    array data, scale, shift;
    selection axes[CG_MAX_RANK];
    cg_edits edits;
    int channel_axis;
} operand;

/* Points into itself, so it cannot be copied. */
typedef struct call {
    test_case t;
    operand input, grad_output;
    array weight, bias;
    array result; /* NaN, or numbers to add to */
    cg_conv conv;
    bool has_stray_index;
    rng r;
} call;

/* `t` is settled. */
call *call_create(const test_case *t);
void call_destroy(call *c);

/* Whether everything that the call reads, and the bytes around it, is unchanged. */
bool call_operands_are_intact(call *c);

int64_t call_guard_bytes(const call *c);

bool operand_holds(const operand *o, const int64_t *index);

/* Where in the values of `factor` lies the one that broadcasts to this element of the operand. */
int64_t broadcast_position(const array *factor, const operand *o, const int64_t *index);

#endif
