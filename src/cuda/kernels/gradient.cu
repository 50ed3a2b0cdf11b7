#include "gradient.cuh"

/* Adds the splits' partial gradients in a fixed order, and overwrites the result or adds to it. Neighbouring
 * threads take neighbouring elements, and a team shares the splits of one. */
extern "C" __global__ void __launch_bounds__(CG_GRADIENT_THREADS)
    add_partials(const __grid_constant__ cg_gradient_args args) {
    const int teams = CG_GRADIENT_THREADS / args.team;
    const team self = team::of(teams, args.team, false);
    const int64_t element = (int64_t)blockIdx.x * teams + self.number;
    join_stream();
    double sum[1] = {0};
    if (element < args.count) {
#pragma unroll 4
        for (int split = self.member; split < args.splits; split += self.size) {
            const int64_t offset = split * args.count + element;
            sum[0] += args.partial_type == FLOAT64 ? load<FLOAT64>(args.partials, offset)
                                                   : load<FLOAT32>(args.partials, offset);
        }
    }
    add_across<CG_GRADIENT_THREADS>(self, sum);
    if (element < args.count && self.member == 0)
        store_gradient(args, element, sum[0]);
}
