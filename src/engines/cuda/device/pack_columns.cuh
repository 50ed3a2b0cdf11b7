/* Packs in one read, where a row is whole, aligned octets. A team of eight lanes takes eight columns of a
 * block row: lane j finds the levels of column j, and codes every eighth row from row j on.
 *
 * Constants: the values' TYPE and the STORAGE. */
#pragma once

#include "engines/cuda/device/octet.cuh"

constexpr int TEAM = CG_OCTET, TEAMS = WARP / TEAM, OWN_ROWS = CG_BLOCK_ELEMENTS / TEAM;

typedef fetched<TYPE, CG_OCTET> octet_values;

/* Neighbouring lanes are in different teams, so that they read neighbouring octets. */
DEVICE int team_member() { return threadIdx.x % WARP / TEAMS; }

DEVICE float of_member(float value, int other) {
    return __shfl_sync(ALL_LANES, value, other * TEAMS + threadIdx.x % TEAMS);
}

struct column_share {
    int64_t block_row, column; /* the team's first column */
    int64_t first, step;       /* the lane's octets */
    int rows;                  /* of the block row */

    DEVICE column_share of(const cg_packing &job, uint64_t team) {
        const uint64_t across = job.blocking.columns / CG_OCTET, block_row = team / across,
                       left = team - block_row * across;
        return {(int64_t)block_row, (int64_t)left * CG_OCTET,
                (int64_t)((block_row * CG_BLOCK_ELEMENTS + team_member()) * across + left),
                (int64_t)across * TEAM, cg_block_row_height(&job, (int64_t)block_row)};
    }

    METHOD void fetch(const void *values, octet_values (&into)[OWN_ROWS]) const {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            into[i] = octet_values::from(values, (first + i * step) * CG_OCTET);
    }

    METHOD int own_rows() const { return (rows - team_member() + TEAM - 1) / TEAM; }

    METHOD cg_block_levels &levels(const cg_packing &job, int k) const {
        return cg_packing_table(&job)[cg_block_at(job.blocking, block_row * CG_BLOCK_ELEMENTS, column + k)];
    }
};

/* Those of a lane's own rows. */
template <int Type>
DEVICE void find_ranges(const fetched<Type, CG_OCTET> (&rows)[OWN_ROWS], finite_range (&columns)[TEAM],
                        float &witness) {
    constexpr bool BY_PAIRS = sizeof(stored_t<Type>) == 2 && __CUDA_ARCH__ >= 800;
    fetched<Type, CG_OCTET> ends[] = {rows[0], rows[0]};
    if constexpr (BY_PAIRS) {
#pragma unroll
        for (int j = CG_OCTET / 2; j < OWN_ROWS * CG_OCTET / 2; j++) {
            const int word = j % (CG_OCTET / 2);
            const uint32_t pair = rows[j / (CG_OCTET / 2)].words.at[word];
            ends[0].words.at[word] = lesser_pairs<Type == BFLOAT16>(ends[0].words.at[word], pair);
            ends[1].words.at[word] = greater_pairs<Type == BFLOAT16>(ends[1].words.at[word], pair);
        }
    }
#pragma unroll
    for (int k = 0; k < TEAM; k++) {
        columns[k] = {rows[0][k], rows[0][k]};
#pragma unroll
        for (int i = 0; i < (BY_PAIRS ? 2 : OWN_ROWS); i++) {
            const float value = BY_PAIRS ? ends[i % 2][k] : rows[i][k];
            columns[k].add({value, value});
            watch(witness, value);
        }
    }
}

/* Halves the columns in each round, so that lane j is left with the team's range of column j. */
DEVICE finite_range range_of_own_column(finite_range (&columns)[TEAM]) {
#pragma unroll
    for (int half = TEAM / 2; half > 0; half /= 2)
#pragma unroll
        for (int k = 0; k < half; k++) {
            const bool upper = team_member() & half;
            const finite_range low = columns[k], high = columns[k + half];
            const finite_range sent = {upper ? low.least : high.least, upper ? low.most : high.most};
            columns[k] = {upper ? high.least : low.least, upper ? high.most : low.most};
            columns[k].add(sent.of_lane_across(half * TEAMS));
        }
    return columns[0];
}

/* Returns false, having done nothing, unless the warp has block rows of the usual height with finite values.
 */
DEVICE bool pack_finite(const cg_packing &job, cg_noise_key key, const column_share &own,
                        const octet_values (&rows)[OWN_ROWS]) {
    finite_range columns[TEAM];
    float witness = own.rows != CG_BLOCK_ELEMENTS;
    find_ranges(rows, columns, witness);
    if (__any_sync(ALL_LANES, witness != 0))
        return false;
    const finite_range range = range_of_own_column(columns);
    const cg_block_levels levels = cg_levels_of({range.least, range.most}, STORAGE);
    own.levels(job, team_member()) = levels;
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

static __device__ __noinline__ void pack_any(const cg_packing &job, cg_noise_key key, column_share own) {
    const cg_block_levels found =
        cg_levels_of(extremes_of_column(job, own.block_row, own.column + team_member()), STORAGE);
    own.levels(job, team_member()) = found;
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
