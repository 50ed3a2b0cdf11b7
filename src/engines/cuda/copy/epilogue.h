/* A GPU's cg_backend.apply_epilogue. */
#ifndef CG_CUDA_COPY_EPILOGUE_H
#define CG_CUDA_COPY_EPILOGUE_H

#include "tensor/backend.h"

cg_status cg_cuda_apply_epilogue(const cg_queue *queue, const cg_view *result, const cg_late_steps *steps);

#endif
