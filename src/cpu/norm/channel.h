/* What is done once for each channel of a batch norm, before its sums and after them. */
#ifndef CG_CPU_NORM_CHANNEL_H
#define CG_CPU_NORM_CHANNEL_H

#include "core/norm/problem.h"
#include "cpu/simd.h"

/* What the sums subtract from x; exact in the type of sums. `offsets` are from cg_norm_pivot_offsets. */
double cg_channel_pivot(const cg_norm_problem *problem, const int64_t offsets[CG_PIVOT_SAMPLES],
                        int64_t channel);

/* Writes the channel's statistics or gradients, and gives the factors of its map. Where that reads no x, they
 * are those of a forward map of dy. */
void cg_channel_conclude(const cg_norm_problem *problem, int64_t channel, double pivot, const double sums[2],
                         double factors[CG_FACTORS]);

#endif
