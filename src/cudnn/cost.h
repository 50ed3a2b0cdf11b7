/* Forecasts cuDNN's time and workspace without asking it, which would take milliseconds. */
#ifndef CG_CUDNN_COST_H
#define CG_CUDNN_COST_H

#include "core/engine.h"
#include "cudnn/layer.h"
#include "runtime/gpu.h"

cg_estimate cg_cudnn_cost(const cg_problem *problem, const cg_cudnn_layer *layer, const cg_gpu *gpu,
                          size_t limit);

#endif
