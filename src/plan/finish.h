/* What the planner itself writes into a problem's result, through the backend. */
#ifndef CG_PLAN_FINISH_H
#define CG_PLAN_FINISH_H

#include "conv/problem.h"
#include "tensor/backend.h"

/* The result of a problem whose sums have no terms: the bias, or zero. */
cg_status cg_finish_without_terms(const cg_problem *problem, const cg_queue *queue);

/* Adds the bias to a result that holds the plain sums. */
cg_status cg_finish_epilogue(const cg_problem *problem, const cg_queue *queue);

/* Applies those that change the result. */
cg_status cg_finish_late_steps(const cg_problem *problem, const cg_queue *queue);

/* Delivers the result of `inner`, which was computed in the workspace in the problem's place. */
cg_status cg_finish_staged(const cg_problem *problem, const cg_problem *inner, const cg_queue *queue);

/* Makes the result NaN if a device-side index is out of range. */
cg_status cg_finish_indices(const cg_problem *problem, const cg_queue *queue);

#endif
