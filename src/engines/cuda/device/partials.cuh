/* Adds up cg_partial_sums, which are moved as float4. */
#pragma once

#include "engines/cuda/device/norm_terms.cuh"

/* In double, so that any centre among the values serves. */
struct merged_sums {
    double centre, first = 0, second = 0, count = 0;

    METHOD void add(float4 part) {
        const pair<double> moved = recentred<double>(part.x, part.y, part.w, centre - part.z);
        first += moved.first;
        second += moved.second;
        count += part.w;
    }

    /* Statistics are first moved to their mean. */
    METHOD float4 as_part(bool statistics) const {
        const float to = statistics && count > 0 ? (float)(centre + first / count) : (float)centre;
        const pair<double> moved = recentred(first, second, count, to - centre);
        return {(float)moved.first, (float)moved.second, to, (float)count};
    }
};
