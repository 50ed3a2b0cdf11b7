/* The CPU's cg_backend.change. */
#ifndef CG_CPU_PACK_CHANGE_H
#define CG_CPU_PACK_CHANGE_H

#include "tensor/backend.h"

cg_status cg_cpu_change(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps);

#endif
