/* A forward pass and an input's gradient in one form, along a spatial axis.
 *
 * Tap t adds position origin + q * down + reach(t) of the operand to position q * up + phase(t) of the
 * result. Going forward, `down` is the stride. Going backward, `up` is: each phase of the result gets only
 * its own taps, so no zeros are multiplied. */
#ifndef CG_CUDA_DEVICE_TAP_AXIS_H
#define CG_CUDA_DEVICE_TAP_AXIS_H

#include "base/integer.h"
#include "conv/problem.h"

typedef struct cg_tap_axis {
    int64_t up, down, origin, pad_phase;
    int64_t span;      /* the longest reach */
    int64_t positions; /* of q */
} cg_tap_axis;

static inline cg_tap_axis cg_tap_axis_of(const cg_problem *problem, int spatial, bool backward) {
    const int64_t stride = problem->stride[spatial], pad = problem->pad[spatial];
    const int64_t last_tap = cg_problem_reach(problem, spatial) - 1;
    const int64_t extent = (backward ? &problem->x : &problem->y)->view.shape[CG_D + spatial];
    if (!backward)
        return (cg_tap_axis){.up = 1, .down = stride, .span = last_tap, .origin = -pad, .positions = extent};
    const int64_t origin = cg_ceil_div(pad - last_tap, stride);
    return (cg_tap_axis){.up = stride,
                         .down = 1,
                         .span = cg_ceil_div(pad, stride) - origin,
                         .origin = origin,
                         .pad_phase = pad - cg_floor_div(pad, stride) * stride,
                         .positions = cg_ceil_div(extent, stride)};
}

#endif
