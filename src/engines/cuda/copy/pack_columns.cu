/* Packs or unpacks where a row is whole, aligned octets, in the teams of device/pack_columns.cuh.
 *
 * Constants: the OPERATION, the values' TYPE, the STORAGE, a block's THREADS, and whether unpacking MASKS. */
#include "engines/cuda/device/pack_columns.cuh"

/* The room that the elements and their blocks leave. */
DEVICE void clear_rest(const cg_packing &job) {
    const int64_t thread = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (const int64_t octet = job.count / CG_OCTET + thread; octet < job.blocking.slots * TEAM)
        store_codes(job, octet, 0);
    for (int64_t slot = job.blocking.block_rows * job.blocking.columns + thread; slot < job.blocking.slots;
         slot += (int64_t)gridDim.x * THREADS)
        cg_packing_table(&job)[slot] = {};
}

DEVICE void pack_share(const cg_packing &job, const column_share &own) {
    const cg_noise_key key = cg_packing_key(&job);
    octet_values rows[OWN_ROWS];
    own.fetch(job.values, rows);
    if (!pack_finite(job, key, own, rows))
        pack_any(job, key, own);
}

DEVICE void unpack(const cg_packing &job, const column_share &own) {
    struct row_codes {
        uint64_t codes;
        unsigned mask;
    };
    const auto codes_of = [&](int i) {
        const int64_t octet = own.first + i * own.step;
        return row_codes{load_bytes(job.codes + octet * CODE_BITS, CODE_BITS), MASKS ? job.mask[octet] : 0U};
    };
    row_codes codes[OWN_ROWS];
#pragma unroll
    for (int i = 0; i < OWN_ROWS; i++)
        codes[i] = codes_of(i);
    float scales[TEAM], shifts[TEAM];
    cg_block_levels levels[TEAM];
    bool usual = own.rows == CG_BLOCK_ELEMENTS;
#pragma unroll
    for (int k = 0; k < TEAM; k++) {
        levels[k] = own.levels(job, k);
        usual &= !cg_has_others(levels[k]);
        scales[k] = MASKS && job.scale ? job.scale[own.column + k] : 1;
        shifts[k] = MASKS && job.scale ? job.shift[own.column + k] : 0;
    }
    const auto write_row = [&](int i, row_codes row, auto decode) {
        float values[CG_OCTET];
#pragma unroll
        for (int k = 0; k < CG_OCTET; k++) {
            values[k] = decode((unsigned)(row.codes >> k * CODE_BITS) & ((1U << CODE_BITS) - 1), levels[k]);
            if (MASKS)
                values[k] = cg_relu_output(row.mask >> k & 1, values[k], scales[k], shifts[k],
                                           cg_least_kept(TYPE == FLOAT16));
        }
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
    join_stream();
    for (int64_t first = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / WARP * TEAMS; first < teams;
         first += (int64_t)gridDim.x * (THREADS / TEAM)) {
        const column_share own =
            column_share::of(job, lesser<int64_t>(first + threadIdx.x % TEAMS, teams - 1));
        if (OPERATION == CG_UNPACK)
            unpack(job, own);
        else
            pack_share(job, own);
    }
    if (OPERATION == CG_PACK)
        clear_rest(job);
}
