/* What ties a group of convolutions to the norms on either side of it: the checks, and the share of the
 * norms' work that the first call's problem is offered. Its plan then tells whether a kernel takes that. */
#ifndef CG_PLAN_LINKS_H
#define CG_PLAN_LINKS_H

#include "plan/group.h"
#include "plan/norm_call.h"

cg_status cg_link_check_before(const cg_norm_call *before, const cg_call_group *group,
                               const cg_norm_call *after);
cg_status cg_link_check_after(const cg_call_group *group, const cg_norm_call *after);

/* As the prologue, where a kernel could apply it. `after` may be NULL. */
void cg_link_offer_map(const cg_norm_call *before, cg_call_group *group, const cg_norm_call *after);

/* As a step of the epilogue, where the norm could start from them. */
void cg_link_offer_sums(cg_call_group *group, const cg_norm_call *after);

#endif
