/* Packs or unpacks in one read, where a row is whole, aligned octets. A team of eight lanes takes eight
 * columns of a block row: lane j finds the levels of column j, and codes every eighth row from row j on.
 *
 * Constants: the OPERATION, the values' TYPE, the STORAGE and a block's THREADS. */
#include "engines/cuda/copy/octet.cuh"

constexpr int TEAM = CG_OCTET, TEAMS = WARP / TEAM, OWN_ROWS = CG_BLOCK_ELEMENTS / TEAM;

typedef fetched<TYPE, CG_OCTET> octet_values;

/* Neighbouring lanes are in different teams, so that they read neighbouring octets. */
DEVICE int member() { return threadIdx.x % WARP / TEAMS; }

DEVICE float of_member(float value, int other) {
    return __shfl_sync(ALL_LANES, value, other * TEAMS + threadIdx.x % TEAMS);
}

struct share {
    int64_t block_row, column; /* the team's first column */
    int64_t first, step;       /* the lane's octets */
    int rows;                  /* of the block row */

    DEVICE share of(const cg_packing &job, uint64_t team) {
        const uint64_t across = job.blocking.columns / CG_OCTET, block_row = team / across,
                       left = team - block_row * across;
        return {(int64_t)block_row, (int64_t)left * CG_OCTET,
                (int64_t)((block_row * CG_BLOCK_ELEMENTS + member()) * across + left), (int64_t)across * TEAM,
                cg_block_row_height(&job, (int64_t)block_row)};
    }

    METHOD int own_rows() const { return (rows - member() + TEAM - 1) / TEAM; }

    METHOD cg_block_levels &levels(const cg_packing &job, int k) const {
        return cg_packing_table(&job)[cg_block_at(job.blocking, block_row * CG_BLOCK_ELEMENTS, column + k)];
    }
};

/* Halves the columns in each round, so that lane j is left with the team's range of column j. */
DEVICE finite_range range_of_own_column(finite_range (&columns)[TEAM]) {
#pragma unroll
    for (int half = TEAM / 2; half > 0; half /= 2)
#pragma unroll
        for (int k = 0; k < half; k++) {
            const bool upper = member() & half;
            const finite_range low = columns[k], high = columns[k + half];
            const finite_range sent = {upper ? low.least : high.least, upper ? low.most : high.most};
            columns[k] = {upper ? high.least : low.least, upper ? high.most : low.most};
            columns[k].add(sent.of_lane_across(half * TEAMS));
        }
    return columns[0];
}

/* Returns false, having done nothing, unless the warp has block rows of the usual height with finite values.
 */
DEVICE bool pack_finite(const cg_packing &job, cg_noise_key key, const share &own) {
    octet_values rows[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
        rows[i] = octet_values::from(job.values, (own.first + i * own.step) * CG_OCTET);
    finite_range columns[TEAM];
    float witness = own.rows != CG_BLOCK_ELEMENTS;
#pragma unroll
    for (int k = 0; k < TEAM; k++) {
        columns[k] = {rows[0][k], rows[0][k]};
#pragma unroll
        for (const octet_values &row : rows) {
            columns[k].add({row[k], row[k]});
            watch(witness, row[k]);
        }
    }
    if (__any_sync(ALL_LANES, witness != 0))
        return false;
    const finite_range range = range_of_own_column(columns);
    const cg_block_levels levels = cg_levels_of({range.least, range.most}, STORAGE);
    own.levels(job, member()) = levels;
    const cg_level_map map = cg_level_map_of(levels);
    cg_level_map maps[TEAM];
#pragma unroll
    for (int k = 0; k < TEAM; k++)
        maps[k] = {of_member(map.half_least, k), of_member(map.levels_per_half, k)};
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
        encode_octet(job, key, own.first + i * own.step, [&](int k, unsigned noise) {
            return cg_encode_finite(rows[i][k], maps[k], cg_highest_level(STORAGE, false), noise);
        });
    return true;
}

DEVICE void pack_any(const cg_packing &job, cg_noise_key key, const share &own) {
    const cg_block_levels found =
        cg_levels_of(extremes_of_column(job, own.block_row, own.column + member()), STORAGE);
    own.levels(job, member()) = found;
    cg_block_levels levels[TEAM];
#pragma unroll
    for (int k = 0; k < TEAM; k++)
        levels[k] = {of_member(found.least, k), of_member(found.step, k)};
#pragma unroll 1
    for (int i = 0; i < own.own_rows(); i++) {
        const int64_t octet = own.first + i * own.step;
        const octet_values row = octet_values::from(job.values, octet * CG_OCTET);
        encode_octet(job, key, octet,
                     [&](int k, unsigned noise) { return cg_encode(row[k], levels[k], STORAGE, noise); });
    }
}

/* The room that the elements and their blocks leave. */
DEVICE void clear_rest(const cg_packing &job) {
    const int64_t thread = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (const int64_t octet = job.count / CG_OCTET + thread; octet < job.blocking.slots * TEAM)
        store_codes(job, octet, 0);
    for (int64_t slot = job.blocking.block_rows * job.blocking.columns + thread; slot < job.blocking.slots;
         slot += (int64_t)gridDim.x * THREADS)
        cg_packing_table(&job)[slot] = {};
}

DEVICE void unpack(const cg_packing &job, const share &own) {
    const auto codes_of = [&](int i) {
        return load_bytes(job.codes + (own.first + i * own.step) * CODE_BITS, CODE_BITS);
    };
    uint64_t codes[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
        codes[i] = codes_of(i);
    cg_block_levels levels[TEAM];
    bool usual = own.rows == CG_BLOCK_ELEMENTS;
#pragma unroll
    for (int k = 0; k < TEAM; k++) {
        levels[k] = own.levels(job, k);
        usual &= !cg_has_others(levels[k]);
    }
    const auto write_row = [&](int i, uint64_t row, auto decode) {
        float values[CG_OCTET];
#pragma unroll
        for (int k = 0; k < CG_OCTET; k++)
            values[k] = decode((unsigned)(row >> k * CODE_BITS) & ((1U << CODE_BITS) - 1), levels[k]);
        store_packet<TYPE>(job.result, (own.first + i * own.step) * CG_OCTET, values);
    };
    if (usual) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            write_row(i, codes[i],
                      [](unsigned code, cg_block_levels of) { return cg_decode_finite(code, of); });
        return;
    }
#pragma unroll 1
    for (int i = 0; i < own.own_rows(); i++)
        write_row(i, codes_of(i),
                  [](unsigned code, cg_block_levels of) { return cg_decode_level(code, of, STORAGE); });
}

/* The last warp's spare teams repeat the last one's work. */
extern "C" __global__ void __launch_bounds__(THREADS) pack_columns(const __grid_constant__ cg_packing job) {
    const int64_t teams = job.blocking.block_rows * (job.blocking.columns / CG_OCTET);
    const cg_noise_key key = cg_packing_key(&job);
    for (int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / WARP * TEAMS; first < teams;
         first += (int64_t)gridDim.x * (THREADS / TEAM)) {
        const share own = share::of(job, lesser<int64_t>(first + threadIdx.x % TEAMS, teams - 1));
        if (OPERATION == CG_UNPACK)
            unpack(job, own);
        else if (!pack_finite(job, key, own))
            pack_any(job, key, own);
    }
    if (OPERATION == CG_PACK)
        clear_rest(job);
}
