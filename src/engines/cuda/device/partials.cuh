/* Adds up cg_partial_sums, which are moved as float4. */
#pragma once

#include "engines/cuda/device/types.cuh"

/* In double, so that any centre among the values serves. */
struct merged_sums {
    double centre, first = 0, second = 0, count = 0;

    METHOD void add(float4 part) {
        const double step = part.z - centre, moved = part.x + part.w * step;
        first += moved;
        second += part.y + step * (part.x + moved);
        count += part.w;
    }

    /* Statistics are first moved to their mean. */
    METHOD float4 as_part(bool statistics) const {
        const float to = statistics && count > 0 ? (float)(centre + first / count) : (float)centre;
        const double step = to - centre, moved = first - count * step;
        return {(float)moved, (float)(second - step * (first + moved)), to, (float)count};
    }
};
