/* Two kinds of copy that rules make in every step, and that copy.cu would make well below memory speed. */
#ifndef CG_CUDA_COPY_SIMPLE_H
#define CG_CUDA_COPY_SIMPLE_H

#include "engines/cuda/copy/copy_args.h"
#include "tensor/backend.h"

/* `args` describes the copy, with its axes simplified. */
bool cg_cuda_round_serves(const cg_copy *copy, const cg_copy_args *args);
cg_status cg_cuda_round(const cg_queue *queue, const cg_copy *copy, cg_copy_args *args);

bool cg_cuda_gather_serves(const cg_copy *copy, const cg_copy_args *args);
cg_status cg_cuda_gather(const cg_queue *queue, const cg_copy *copy, cg_copy_args *args);

#endif
