/* The CPU's cg_backend.apply_epilogue. */
#ifndef CG_CPU_PACK_EPILOGUE_H
#define CG_CPU_PACK_EPILOGUE_H

#include "tensor/backend.h"

cg_status cg_cpu_apply_epilogue(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps);

#endif
