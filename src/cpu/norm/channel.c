#include "cpu/norm/channel.h"

#include <math.h>

static double as_sum(const cg_norm_problem *problem, double value) {
    return problem->dtype == CG_FLOAT64 ? value : (float)value;
}

static double backward_centre(const cg_norm_problem *problem, int64_t channel) {
    return cg_norm_load(problem, problem->from_output ? CG_BIASES : CG_MEANS, channel, 0);
}

double cg_channel_pivot(const cg_norm_problem *problem, const int64_t offsets[CG_PIVOT_SAMPLES],
                        int64_t channel) {
    if (problem->backward)
        return as_sum(problem, backward_centre(problem, channel));
    if (cg_norm_values(problem) == 0)
        return 0;
    double v[CG_PIVOT_SAMPLES];
    for (int i = 0; i < CG_PIVOT_SAMPLES; i++)
        v[i] =
            cg_scalar_load(problem->x.data, problem->dtype, channel * problem->x.strides[CG_C] + offsets[i]);
    const double low = v[0] < v[1] ? v[0] : v[1], high = v[0] < v[1] ? v[1] : v[0];
    const double raised = v[2] < low ? low : v[2];
    return raised > high ? high : raised;
}

static void conclude_forward(const cg_norm_problem *problem, int64_t channel, double pivot,
                             const double sums[2], double factors[CG_FACTORS]) {
    double mean = 0, invstd = 0;
    if (problem->sums || cg_norm_has(problem, CG_RUNNING_MEANS)) {
        const double running_mean = cg_norm_load(problem, CG_RUNNING_MEANS, channel, 0);
        const double running_var = cg_norm_load(problem, CG_RUNNING_VARS, channel, 0);
        const double count = problem->count, drift = sums[0] / count,
                     spread = sums[1] / count - drift * drift;
        const double own_variance = spread < 0 ? 0 : spread,
                     variance = problem->sums ? own_variance : running_var;
        mean = problem->sums ? pivot + drift : running_mean;
        invstd = 1 / sqrt(variance + problem->eps);
        cg_norm_store(problem, CG_MEANS, channel, mean);
        cg_norm_store(problem, CG_VARIANCES, channel, variance);
        cg_norm_store(problem, CG_INVSTDS, channel, invstd);
        if (problem->sums && count > 1) {
            const double moved = problem->momentum, kept = 1 - moved;
            cg_norm_store(problem, CG_RUNNING_MEANS, channel, kept * running_mean + moved * mean);
            cg_norm_store(problem, CG_RUNNING_VARS, channel,
                          kept * running_var + moved * variance * count / (count - 1));
        }
    } else {
        mean = cg_norm_load(problem, CG_MEANS, channel, 0);
        invstd = cg_norm_load(problem, CG_INVSTDS, channel, 0);
    }
    factors[CG_CENTRE] = mean;
    factors[CG_SLOPE] = cg_norm_load(problem, CG_WEIGHTS, channel, 1) * invstd;
    factors[CG_OFFSET] = cg_norm_load(problem, CG_BIASES, channel, 0);
}

static void conclude_backward(const cg_norm_problem *problem, int64_t channel, const double sums[2],
                              double factors[CG_FACTORS]) {
    const double weight = cg_norm_load(problem, CG_WEIGHTS, channel, 1);
    const double invstd = cg_norm_load(problem, CG_INVSTDS, channel, 0),
                 centre = backward_centre(problem, channel);
    double unit = invstd; /* xhat = (x - centre) * unit */
    if (problem->from_output)
        unit = weight == 0 ? 0 : 1 / weight;
    double grad_weight = (sums[1] + (as_sum(problem, centre) - centre) * sums[0]) * unit, grad_bias = sums[0];
    if (problem->sums) {
        cg_norm_store(problem, CG_WEIGHT_SUMS, channel, grad_weight);
        cg_norm_store(problem, CG_BIAS_SUMS, channel, grad_bias);
    } else {
        grad_weight = cg_norm_load(problem, CG_WEIGHT_SUMS, channel, 0);
        grad_bias = cg_norm_load(problem, CG_BIAS_SUMS, channel, 0);
    }
    const double gain = weight * invstd, share = -gain / problem->count;
    factors[CG_SLOPE] = problem->training ? share * grad_weight * unit : gain;
    if (problem->training) {
        factors[CG_CENTRE] = centre;
        factors[CG_GAIN] = gain;
        factors[CG_OFFSET] = share * grad_bias;
    }
}

void cg_channel_conclude(const cg_norm_problem *problem, int64_t channel, double pivot, const double sums[2],
                         double factors[CG_FACTORS]) {
    memset(factors, 0, CG_FACTORS * sizeof(double));
    if (problem->backward)
        conclude_backward(problem, channel, sums, factors);
    else
        conclude_forward(problem, channel, pivot, sums, factors);

    /* What the centre loses by rounding goes into the offset. */
    const double rounded = as_sum(problem, factors[CG_CENTRE]);
    factors[CG_OFFSET] += (rounded - factors[CG_CENTRE]) * factors[CG_SLOPE];
    factors[CG_CENTRE] = rounded;
}
