/* A GPU's cg_backend.change. */
#ifndef CG_CUDA_COPY_CHANGE_H
#define CG_CUDA_COPY_CHANGE_H

#include "tensor/backend.h"

cg_status cg_cuda_change(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps);

#endif
