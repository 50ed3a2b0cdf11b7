/* On a GPU, only slow kernels apply a nonlinear edit as they load, so each gradient would stage grad_output
 * for itself. Where the workspace holds all of it, they share one edited copy. So they do of a few
 * chosen channels (plan/gathering.h). */
#ifndef CG_PLAN_SHARED_COPY_H
#define CG_PLAN_SHARED_COPY_H

#include "plan/fused.h"

/* Makes the calls read the copy, if they can share one. */
void cg_shared_copy_find(cg_call_group *self);

/* A dry run only compiles. */
cg_status cg_shared_copy_make(cg_call_group *self, void *workspace, void *stream, bool dry_run);

#endif
