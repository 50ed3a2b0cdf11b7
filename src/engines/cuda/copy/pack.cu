/* Any cg_packing. A thread takes an octet, and where there is one column, eight neighbouring threads take one
 * packed block.
 *
 * Constants: the OPERATION, the values' TYPE, the STORAGE, a block's THREADS, whether unpacking MASKS, and
 * whether find_levels runs for several COLUMNS. */
#include "engines/cuda/device/octet.cuh"

typedef sum_t<TYPE> sum;

constexpr int OWN = CG_OCTET, TEAM = CG_BLOCK_ELEMENTS / OWN;

DEVICE cg_block_levels levels_of_team(int count, const sum (&values)[OWN]) {
    cg_extremes block = cg_no_extremes();
#pragma unroll
    for (int k = 0; k < OWN; k++)
        block = k < count ? cg_extremes_merge(block, cg_extremes_of((float)values[k])) : block;
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2)
        block = cg_extremes_merge(block, {__shfl_xor_sync(ALL_LANES, block.least, distance),
                                          __shfl_xor_sync(ALL_LANES, block.most, distance),
                                          __shfl_xor_sync(ALL_LANES, block.others, distance)});
    return cg_levels_of(block, STORAGE);
}

/* Of one column. Returns false, having done nothing, unless the warp has whole blocks of finite values. */
DEVICE bool pack_finite(const cg_packing &job, cg_noise_key key, int64_t first, int count,
                        const sum (&values)[OWN]) {
    finite_range block = {(float)values[0], (float)values[0]};
    float witness = count < OWN;
#pragma unroll
    for (const sum value : values) {
        block.add({(float)value, (float)value});
        watch(witness, (float)value);
    }
    if (__any_sync(ALL_LANES, witness != 0))
        return false;
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2)
        block.add(block.of_lane_across(distance));
    const cg_block_levels levels = cg_levels_of({block.least, block.most}, STORAGE);
    if (threadIdx.x % TEAM == 0)
        cg_packing_table(&job)[(uint64_t)first / CG_BLOCK_ELEMENTS] = levels;
    const cg_level_map map = cg_level_map_of(levels);
    encode_octet(job, key, (uint64_t)first / OWN, [&](int k, unsigned noise) {
        return cg_encode_finite((float)values[k], map, cg_highest_level(STORAGE, false), noise);
    });
    return true;
}

DEVICE void pack_own(const cg_packing &job, cg_noise_key key, int64_t first, int count,
                     const sum (&values)[OWN]) {
    if (!COLUMNS && pack_finite(job, key, first, count, values))
        return;
    cg_block_levels levels[OWN] = {}, *table = cg_packing_table(&job);
    if (!COLUMNS)
        levels[0] = levels_of_team(count, values);
    const int64_t slot = first / CG_BLOCK_ELEMENTS;
    if (slot >= job.blocking.slots)
        return;
    if (threadIdx.x % TEAM == 0 && (!COLUMNS || slot >= job.blocking.block_rows * job.blocking.columns))
        table[slot] = levels[0];
    if (COLUMNS)
        load_levels(table, job.blocking, first, levels);
    encode_octet(job, key, first / OWN, [&](int k, unsigned noise) {
        return k < count ? cg_encode((float)values[k], levels[COLUMNS ? k : 0], STORAGE, noise) : 0;
    });
}

DEVICE void save_own(const cg_packing &job, int64_t first, int count, const sum (&values)[OWN]) {
    unsigned mask = 0;
#pragma unroll
    for (int k = 0; k < OWN; k++)
        mask |= (unsigned)(k < count && cg_passes(values[k], (sum)job.number)) << k;
    job.codes[first / OWN] = (unsigned char)mask;
}

DEVICE void store_own(const cg_packing &job, int64_t first, int count, const sum (&values)[OWN]) {
    if (job.aligned && count == OWN) {
        store_packet<TYPE>(job.result, first, values);
        return;
    }
#pragma unroll
    for (int k = 0; k < OWN; k++)
        if (k < count)
            store<TYPE>(job.result, first + k, values[k]);
}

DEVICE void apply_own(const cg_packing &job, int64_t first, int count, sum (&values)[OWN]) {
    const unsigned mask = job.codes[first / OWN];
#pragma unroll
    for (int k = 0; k < OWN; k++)
        values[k] = cg_masked(mask >> k & 1, (sum)job.number, values[k]);
    store_own(job, first, count, values);
}

DEVICE void unpack_own(const cg_packing &job, int64_t first, int count) {
    sum values[OWN];
    decode_packet(job.codes, job.blocking, first, STORAGE, values);
#pragma unroll
    for (int k = 0; MASKS && k < OWN; k++)
        values[k] = k < count
                        ? cg_relu_output_at(&job, first + k, (float)values[k], cg_least_kept(TYPE == FLOAT16))
                        : 0;
    store_own(job, first, count, values);
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_codes(const __grid_constant__ cg_packing job) {
    join_stream();
    const cg_noise_key key = cg_packing_key(&job);
    for (int64_t start = (int64_t)blockIdx.x * THREADS * OWN; start < job.count;
         start += (int64_t)gridDim.x * THREADS * OWN) {
        const int64_t first = start + (int64_t)threadIdx.x * OWN;
        const int count = (int)lesser<int64_t>(job.count - first, OWN);
        if (OPERATION == CG_UNPACK) {
            if (count > 0)
                unpack_own(job, first, count);
            continue;
        }
        sum values[OWN];
        if (job.aligned && count == OWN) {
            const auto own = fetched<TYPE, OWN>::from(job.values, first);
#pragma unroll
            for (int k = 0; k < OWN; k++)
                values[k] = own[k];
        } else {
#pragma unroll
            for (int k = 0; k < OWN; k++)
                values[k] = k < count ? load<TYPE>(job.values, first + k) : 0;
        }
        if (OPERATION == CG_PACK)
            pack_own(job, key, first, count, values);
        else if (OPERATION == CG_SAVE_MASK && count > 0)
            save_own(job, first, count, values);
        else if (count > 0)
            apply_own(job, first, count, values);
    }
}

#if COLUMNS
/* It runs before pack_codes. A thread takes a block. */
extern "C" __global__ void __launch_bounds__(THREADS) find_levels(const __grid_constant__ cg_packing job) {
    const int64_t columns = job.blocking.columns;
    join_stream();
    for (int64_t item = (int64_t)blockIdx.x * THREADS + threadIdx.x; item < job.blocking.block_rows * columns;
         item += (int64_t)gridDim.x * THREADS) {
        const int64_t block_row = item / columns, column = item - block_row * columns;
        cg_packing_table(&job)[cg_block_at(job.blocking, block_row * CG_BLOCK_ELEMENTS, column)] =
            cg_levels_of(extremes_of_column(job, block_row, column), STORAGE);
    }
}
#endif
