/* A batch norm's forward map that also packs its input, and perhaps its result and the ReLU's mask.
 *
 * The tensors are dense matrices of whole block rows. A team of device/pack_columns.cuh takes eight columns
 * of a block row, and a tile's blocks take turns with the teams.
 *
 * The registers hold only one share, so memory would stand idle while that is packed. So a thread copies its
 * next share into shared memory meanwhile, or where that has no room, into the L2 cache.
 *
 * Constants: the STORAGE, SAVES_RESULT and SAVES_MASK; and how many of x and the residual are STAGED so. */
#pragma once

#include "engines/cuda/device/pack_columns.cuh"
#include "engines/cuda/device/ptx_async.cuh"
#include "engines/cuda/norm/map.cuh"

DEVICE column_share share_of(const cg_norm_args &args, int32_t tile, index_t team) {
    const index_t across = (index_t)args.channels / CG_OCTET,
                  octet = tile * (index_t)args.lanes.value + take_digit(team, args.lanes);
    return {team, octet * CG_OCTET, (team * CG_BLOCK_ELEMENTS + team_member()) * across + octet,
            across * TEAM, CG_BLOCK_ELEMENTS};
}

DEVICE octet_values *stage_of(int image, int row) {
    return (octet_values *)dynamic_shared() + (image * OWN_ROWS + row) * CG_NORM_THREADS + threadIdx.x;
}

DEVICE void stage_share(const cg_norm_args &args, const column_share &next) {
    static_assert(CG_X == 0 && CG_RESIDUAL == 1, "the images are staged in this order");
    const auto octet_of = [&](int j) {
        return (const octet_values *)args.images[j / OWN_ROWS] + next.first + j % OWN_ROWS * next.step;
    };
    const uint32_t first =
        after_barrier(shared_address(stage_of(0, 0))); /* once the last one has been read */
#pragma unroll
    for (int j = 0; j < STAGED * OWN_ROWS; j++)
        copy_async<sizeof(octet_values)>(first + j * CG_NORM_THREADS * sizeof(octet_values), octet_of(j),
                                         true);
    copies_commit();
#pragma unroll
    for (int j = STAGED * OWN_ROWS; j < (1 + RESIDUAL) * OWN_ROWS; j++)
        prefetch(octet_of(j));
}

template <int Image>
DEVICE void take_share(const cg_norm_args &args, const column_share &own, octet_values (&rows)[OWN_ROWS]) {
    if (Image >= STAGED)
        return own.fetch(args.images[Image], rows);
    copies_wait<0>();
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
        rows[i] = *stage_of(Image, i);
}

/* As map_channel, for a tile in which some channel's factors do not serve. */
static __device__ __noinline__ void map_share_exactly(const cg_norm_args &args, column_share own,
                                                      const cg_map *maps) {
#pragma unroll 1
    for (int j = 0; j < OWN_ROWS * CG_OCTET; j++) {
        const int k = j % CG_OCTET;
        const int64_t offset = (own.first + j / CG_OCTET * own.step) * CG_OCTET + k;
        const channel_map exact = {maps[k], {}};
        const sum x = load<TYPE>(args.images[CG_X], offset),
                  residual = RESIDUAL ? load<OUTER>(args.images[CG_RESIDUAL], offset) : (sum)-0.0;
        sum narrow_dy = 0;
        double dy = 0;
        store<OUTER>(args.result, offset,
                     exact.has_factors() ? factors::of(exact).value(args, x, residual, narrow_dy)
                                         : exact.value(args, x, residual, dy));
    }
}

/* `rows` has the residual, and gets the result. */
DEVICE void map_share(const cg_norm_args &args, const column_share &own, const factors *table,
                      const octet_values (&x)[OWN_ROWS], octet_values (&rows)[OWN_ROWS]) {
#pragma unroll
    for (int k = 0; k < CG_OCTET; k += 2) {
        const factors both[] = {table[k], table[k + 1]};
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++) {
            const auto value = [&](int half) {
                sum dy = 0;
                return both[half].value(args, x[i][k + half], RESIDUAL ? rows[i][k + half] : (sum)-0.0, dy);
            };
            rows[i].words.at[k / 2] = pack<OUTER>(value(0), value(1));
        }
    }
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
        ((octet_values *)args.result)[own.first + i * own.step] = rows[i];
}

DEVICE void save_mask(const cg_packing &job, const column_share &own, const octet_values (&rows)[OWN_ROWS]) {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++) {
        unsigned mask = 0;
#pragma unroll
        for (int k = 0; k < CG_OCTET; k++)
            mask |= (unsigned)cg_passes(rows[i][k], ACTIVATION == CG_ACT_RELU6 ? 6 : (float)CG_NAN) << k;
        job.codes[own.first + i * own.step] = (unsigned char)mask;
    }
}

template <class Concluded>
DEVICE void sweep_map(const cg_norm_args &args, const thread_place &self, const channel_role &task,
                      Concluded concluded) {
    __shared__ factors table[TILE_CHANNELS];
    __shared__ cg_map maps[TILE_CHANNELS];
    const index_t teams = (index_t)args.saved_input.blocking.block_rows * (index_t)args.lanes.value,
                  round = args.splits * (CG_NORM_THREADS / TEAM),
                  in_block = threadIdx.x / WARP * TEAMS + threadIdx.x % TEAMS;
    index_t team = teams - 1 - self.split * (CG_NORM_THREADS / TEAM) - (in_block ^ (TEAMS - 1));
    if (team >= 0)
        stage_share(args, share_of(args, self.tile, team));
    const cg_map map = concluded();
    if (task.owner)
        maps[task.slot] = map;
    const bool exactly = __syncthreads_or(!leave_factors(args, task, map, table));
#pragma unroll 1
    for (; team >= 0; team -= round) {
        const column_share own = share_of(args, self.tile, team);
        const index_t slot = (index_t)own.column - self.tile * args.tile_channels;
        if (exactly)
            map_share_exactly(args, own, maps + slot);
        octet_values x[OWN_ROWS], rows[OWN_ROWS] = {};
        take_share<CG_X>(args, own, x);
        if (exactly)
            own.fetch(args.result, rows);
        else if (RESIDUAL)
            take_share<CG_RESIDUAL>(args, own, rows);
        if (team >= round)
            stage_share(args, share_of(args, self.tile, team - round));
        if (!exactly)
            map_share(args, own, table + slot, x, rows);
        const bool has_input = pack_finite(args.saved_input, cg_packing_key(&args.saved_input), own, x);
        if (SAVES_MASK)
            save_mask(args.saved_mask, own, rows);
        const bool has_result =
            !SAVES_RESULT || pack_finite(args.saved_result, cg_packing_key(&args.saved_result), own, rows);
        if (!has_input)
            pack_any(args.saved_input, cg_packing_key(&args.saved_input), own);
        if (!has_result) {
            __syncwarp(); /* it reads what the team's other lanes have stored */
            pack_any(args.saved_result, cg_packing_key(&args.saved_result), own);
        }
    }
}
