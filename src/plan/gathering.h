/* In channels-last, a kernel that follows a choice of channels loads two or four bytes at a time. So the copy
 * that a layer's gradients share (plan/shared_copy.h) holds just the chosen ones, side by side. Each gradient
 * is then that of a plain, narrower layer: with the chosen rows of the weight, or into rows that are spread
 * out afterwards. Zeros fill the channels up to whole packets, and stand in for repeats. */
#ifndef CG_PLAN_GATHERING_H
#define CG_PLAN_GATHERING_H

#include "conv/call.h"
#include "tensor/backend.h"

static inline bool cg_call_gathers(const cg_call *call) {
    return call->gathering.chosen.kind != CG_SELECTION_ALL;
}

/* How many channels the narrower layer would have; 0 if the call cannot gain by it. */
int64_t cg_gathered_channels(const cg_call *call);

/* The workspace that it takes beside the copy. */
int64_t cg_gathering_bytes(const cg_call *call);

/* Narrows the problem, whose grad_output is the shared copy already. */
void cg_gathering_begin(cg_call *call, const cg_selection *chosen);

/* Before the copy. The rest read what it leaves in the workspace. */
cg_status cg_gathering_resolve(const cg_call *call, const cg_queue *queue, char *workspace);

/* The chosen channels, as a cg_copy gathers them. */
cg_selection cg_gathering_list(const cg_call *call, const char *workspace);

/* After `problem`, the call's own with all its pointers. */
cg_status cg_gathering_finish(const cg_call *call, const cg_problem *problem, const cg_queue *queue,
                              const char *workspace);

#endif
