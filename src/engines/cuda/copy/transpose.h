/* The copies that change the layout of small planes, whose rows are too short for copy.cu's tiles. */
#ifndef CG_CUDA_COPY_TRANSPOSE_H
#define CG_CUDA_COPY_TRANSPOSE_H

#include "tensor/backend.h"

bool cg_cuda_transpose_serves(const cg_copy *copy);

cg_status cg_cuda_transpose(const cg_queue *queue, const cg_copy *copy);

#endif
