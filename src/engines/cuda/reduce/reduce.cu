/* Sums a lazy operand over all axes but the channels and perhaps the samples, or takes magnitudes.
 *
 * A team of threads shares a job, and the splits of the grid share its terms. With ACROSS, memory runs along
 * the channels: a job is a packet of them, and neighbouring threads take neighbouring jobs. Without it, a job
 * is one channel, and neighbouring threads read its neighbouring packets.
 *
 * Other constants: TYPE, EDIT, SELECTS and NARROW of the source; the elements in a packet, READ;
 * MAGNITUDE, a cg_magnitude or 0; and RECOMPUTES, if it has the totals of a bias gradient, and must replace
 * those that are not finite.
 */
#include "engines/cuda/device/reader.cuh"
#include "engines/cuda/reduce/reduce_args.h"
#include "engines/cuda/reduce/split_k.cuh"

constexpr bool NORMS = MAGNITUDE == 2, LARGEST = MAGNITUDE == 3;

typedef reader<TYPE, EDIT, SELECTS> source;
typedef sum_t<NORMS ? FLOAT64 : TYPE> sum; /* a float's square may not fit in a float */

constexpr int RESULTS = ACROSS ? READ : 1;

template <class T> DEVICE T joined(T total, T term) {
    if (!LARGEST)
        return total + term;
    return term > total || term != term ? term : total;
}

/* Adds a few packets, `spacing` terms apart. */
DEVICE void add_packets(const cg_reader_args &args, cursor job, index_t channel, index_t first, int spacing,
                        index_t end, sum (&sums)[RESULTS]) {
    const cg_axis_args &inner = args.axes[ACROSS ? CG_CHANNEL_SLOT : CG_LAST_SLOT];
    cursor at[CG_REDUCE_PACKETS];
    index_t term[CG_REDUCE_PACKETS], start[CG_REDUCE_PACKETS];
#pragma unroll
    for (int p = 0; p < CG_REDUCE_PACKETS; p++) {
        term[p] = first + p * spacing;
        job.live = job.live && term[p] < end;
        start[p] = ACROSS ? channel : take_digit(term[p], inner.steps) * READ;
        at[p] = ACROSS ? job : source::step_unfiltered(job, inner, start[p]);
    }
    source::walk<CG_FIRST_SUMMED_SLOT, ACROSS ? CG_LAST_SLOT : CG_LAST_SLOT - 1>(args, at, term);
    fetched<TYPE, READ> plain[CG_REDUCE_PACKETS];
#pragma unroll
    for (int p = 0; p < CG_REDUCE_PACKETS; p++)
        plain[p] = source::fetch<READ>(args, at[p]);
#pragma unroll
    for (int p = 0; p < CG_REDUCE_PACKETS; p++) {
        source::sum values[READ];
        nonlinear_edit rest(args.nonlinear);
        source::expand_unfiltered(args, at[p], inner, plain[p], rest, values);
        if (!ACROSS) /* else the channels are chosen once, from the sums */
            source::filter(at[p], inner, start[p], values);
#pragma unroll
        for (int k = 0; k < READ; k++)
            sums[k % RESULTS] = joined<sum>(sums[k % RESULTS], NORMS       ? (sum)values[k] * values[k]
                                                               : MAGNITUDE ? fabs(values[k])
                                                                           : values[k]);
    }
}

/* Short runs in the type of sums, added in double: fast, and as accurate at any length. */
DEVICE void add_terms(const cg_reduce_args &args, index_t job, int split, team self, sum (&sums)[RESULTS]) {
    constexpr int ROUNDS = 8;
    const cg_axis_args &channels = args.source.axes[CG_CHANNEL_SLOT];
    const index_t channel = take_digit(job, channels.steps) * RESULTS;
    cursor at = source::walk<CG_SAMPLE_SLOT, CG_SAMPLE_SLOT>(args.source, job);
    at = ACROSS ? source::step_unfiltered(at, channels, channel) : source::step(at, channels, channel);

    double totals[RESULTS] = {};
    const index_t end = lesser<index_t>(args.terms, (split + 1) * args.per_split);
    for (index_t term = split * args.per_split + self.member; at.live && term < end;) {
        sum run[RESULTS] = {};
#pragma unroll 1
        for (int round = 0; round < ROUNDS && term < end; round++, term += CG_REDUCE_PACKETS * self.size)
            add_packets(args.source, at, channel, term, self.size, end, run);
#pragma unroll
        for (int k = 0; k < RESULTS; k++)
            totals[k] = joined<double>(totals[k], run[k]);
    }
#pragma unroll
    for (int k = 0; k < RESULTS; k++)
        sums[k] = (sum)totals[k];
    if (ACROSS)
        source::filter(at, channels, channel, sums);
}

/* The blocks that a multiprocessor should hold. That bounds the registers of the exact path, which spills. */
constexpr int RESIDENT_BLOCKS = !RECOMPUTES ? 0 : (ACROSS || EDIT || SELECTS ? 3 : 6);

extern "C" __global__ void __launch_bounds__(CG_REDUCE_THREADS, RESIDENT_BLOCKS)
    reduce(const __grid_constant__ cg_reduce_args args) {
    const team self = team::of(args.teams, args.team, !ACROSS);
    const int blocks = gridDim.x / args.result.splits, split = blockIdx.x / blocks;
    join_stream();
    source::begin(args.source);
    for (index_t first = (index_t)(blockIdx.x % blocks) * args.teams; first < args.jobs;
         first += (index_t)blocks * args.teams) {
        const index_t job = first + self.number;
        const bool busy = job < args.jobs && self.number < args.teams && self.member < self.size;
        sum sums[RESULTS] = {};
        if (busy)
            add_terms(args, job, split, self, sums);
        join_across<CG_REDUCE_THREADS>(self, sums, [](sum total, sum term) { return joined(total, term); });
#pragma unroll
        for (int k = 0; k < RESULTS; k++) {
            const bool has = busy && self.member == 0;
            if (RECOMPUTES)
                sums[k] = made_exact(args.result, args.exact, has, job * RESULTS + k, sums[k]);
            if (has)
                deliver(args.result, split, job * RESULTS + k, NORMS ? (sum)sqrt(sums[k]) : sums[k]);
        }
    }
}
