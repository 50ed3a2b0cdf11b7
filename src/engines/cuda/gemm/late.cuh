/* The late steps (device/late.cuh), on a subtile's values while they lie in a buffer.
 *
 * A thread takes PIECES pieces of each buffer, all in the same OWN_COLUMNS columns, so that its sums need few
 * registers. A piece is one word of a row, or with D_TRANSPOSED 16 bytes of a column. SHARERS threads have
 * the same columns. */
#pragma once

#include "engines/cuda/gemm/images.cuh"

constexpr int PIECE_WORDS = D_TRANSPOSED ? PIECE_BYTES / 4 : 1, PIECE_VALUES = PIECE_WORDS * 4 / OUT_ELEMENT;
constexpr int OWN_COLUMNS = D_TRANSPOSED ? 1 : PIECE_VALUES, PIECE_ROWS = PIECE_VALUES / OWN_COLUMNS;
constexpr int SHARERS = WARPGROUP * OWN_COLUMNS / OUT_COLUMNS;
constexpr int OWN_ROWS = GEMM_SUBTILE_ROWS / SHARERS, PIECES = OWN_ROWS / PIECE_ROWS;
constexpr int SUBTILE_BUFFERS = (WIDTH + OUT_COLUMNS - 1) / OUT_COLUMNS;

/* Short lines lie two in a row of banks, so there a warp's two sharers take turns. */
constexpr int ROW_STEP = D_TRANSPOSED ? PIECE_ROWS : GEMM_LINE_BYTES / OUT_LINE_BYTES;

/* What the late steps keep for each consumer in shared memory. */
constexpr int FACTORS_BYTES = GRADIENT_SUMS ? SUBTILE_BUFFERS * OUT_COLUMNS * sizeof(norm_factors) : 0;

typedef fetched<OUT_TYPE, PIECE_VALUES> piece;

DEVICE int sharer() { return threadIdx.x % WARPGROUP / (WARPGROUP / SHARERS); }
DEVICE int own_column() { return threadIdx.x % (WARPGROUP / SHARERS) * OWN_COLUMNS; }

DEVICE int own_row() {
    constexpr int TURNS_OF_ROWS = D_TRANSPOSED ? 1 : ROW_STEP;
    return sharer() / TURNS_OF_ROWS * TURNS_OF_ROWS * OWN_ROWS + sharer() % TURNS_OF_ROWS;
}

DEVICE uint32_t place_of_piece(int p) { return place_in_buffer(own_row() + p * ROW_STEP, own_column()); }

DEVICE piece piece_in(const char *buffer, int p) { return piece::from(buffer + place_of_piece(p), 0); }

/* How many of a thread's pieces are inside. */
DEVICE int pieces_inside(const gemm_axis &rows, int first_row) {
    const position down = position::on(rows, first_row + own_row());
    const int left = down.batch < rows.batches ? greater(rows.length - down.offset, 0) : 0;
    return lesser((left + ROW_STEP - 1) / ROW_STEP, PIECES);
}

/* In a subtile of x that a stage holds. */
DEVICE piece piece_of_x(const char *x, int first, int p) {
    const int column = first + own_column();
    return piece::from(x + column / LINE * GEMM_SUBTILE_BYTES +
                           swizzled<GEMM_LINE_BYTES>(own_row() + p * ROW_STEP, column % LINE * OUT_ELEMENT),
                       0);
}

struct late_steps {
    norm_factors *factors; /* FACTORS_BYTES of the consumer's own */
    channel_sums sums[SUBTILE_BUFFERS][OWN_COLUMNS];
    float count = 0;

    /* Starts a part of the sums. A consumer's threads call it together. */
    METHOD void begin(const gemm_args &args, const item &corner, int sample, int barrier) {
        *this = {factors};
        if (GRADIENT_SUMS) {
#pragma unroll 1
            for (int column = threadIdx.x % WARPGROUP; column < SUBTILE_BUFFERS * OUT_COLUMNS;
                 column += WARPGROUP)
                factors[column] =
                    norm_factors::of(args.late, sample,
                                     corner.group * args.columns.length +
                                         lesser(corner.column + column, args.columns.length - 1));
            barrier_sync(barrier, WARPGROUP);
        }
    }

    /* If Whole, all of the pieces are `inside`. */
    template <bool Whole> METHOD void add_statistics(const piece (&values)[PIECES], int first, int inside) {
        const auto exists = [&](int i) { return Whole || i / PIECE_ROWS < inside; };
        const float after = count + (float)((Whole ? PIECES : inside) * PIECE_ROWS);
#pragma unroll
        for (int c = 0; c < OWN_COLUMNS; c++)
            sums[first / OUT_COLUMNS][c].add_values<OUT_TYPE, OWN_ROWS>(
                count, after, [&](int i) { return values[i / PIECE_ROWS][i % PIECE_ROWS + c]; }, exists);
        if (first + OUT_COLUMNS >= WIDTH)
            count = after;
    }

    /* What lies beyond the result's edge is zero in the buffer too, so it adds nothing. */
    METHOD void add_gradients(const gemm_args &args, const piece (&values)[PIECES], int first,
                              const piece (&inputs)[PIECES]) {
#pragma unroll
        for (int c = 0; c < OWN_COLUMNS; c++) {
            const norm_factors own = factors[first + own_column() + c];
            channel_sums subtile;
#pragma unroll
            for (int i = 0; i < OWN_ROWS; i++)
                subtile.add_gradient(args.late, own, values[i / PIECE_ROWS][i % PIECE_ROWS + c],
                                     inputs[i / PIECE_ROWS][i % PIECE_ROWS + c]);
            sums[first / OUT_COLUMNS][c].add(subtile);
        }
    }

    /* On the buffer that starts at column `first`, with its `slot` of images. `x` is read if
     * RELU_OUTPUT_IS_X. */
    METHOD void apply(const gemm_args &args, char *buffer, int first, int inside, const char *slot,
                      const char *x) {
        piece values[PIECES], inputs[PIECES];
#pragma unroll
        for (int p = 0; p < PIECES; p++) {
            values[p] = piece_in(buffer, p);
            const piece residual = RESIDUAL ? piece_in(slot + RESIDUAL_IMAGE * BUFFER_BYTES, p) : piece{};
            const piece output = RELU_OUTPUT_IS_X    ? piece_of_x(x, first, p)
                                 : READS_RELU_OUTPUT ? piece_in(slot + RELU_IMAGE * BUFFER_BYTES, p)
                                                     : piece{};
#pragma unroll
            for (int w = 0; w < PIECE_WORDS; w++)
                values[p].words.at[w] = elementwise_steps_on_word<OUT_TYPE>(
                    values[p].words.at[w], residual.words.at[w], output.words.at[w]);
        }
#pragma unroll
        for (int p = 0; GRADIENT_SUMS && p < PIECES; p++)
            inputs[p] = piece_in(slot + NORM_IMAGE * BUFFER_BYTES, p);
#pragma unroll
        for (int p = 0; ELEMENTWISE && p < PIECES; p++)
            *(piece::words_t *)(buffer + place_of_piece(p)) = values[p].words;
        if (GRADIENT_SUMS)
            add_gradients(args, values, first, inputs);
        else if (STATISTICS && inside == PIECES)
            add_statistics<true>(values, first, inside);
        else if (STATISTICS)
            add_statistics<false>(values, first, inside);
    }

    /* Adds up the sharers' sums as one part, in the buffers. The first sharer has the most values, so moving
     * the others' sums to its centre cancels little. A consumer's threads call it together. */
    METHOD void leave(const gemm_args &args, const item &corner, int sample, int part, char *buffers,
                      int barrier) {
        struct tables {
            float2 sums[SHARERS][WIDTH];
            float centres[WIDTH], counts[SHARERS];
        } &all = *(tables *)buffers;
        static_assert(!NORM_SUMS || sizeof all <= STORER_BYTES);
        const auto for_own_columns = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < SUBTILE_BUFFERS * OWN_COLUMNS; i++)
                if (const int column = i / OWN_COLUMNS * OUT_COLUMNS + own_column() + i % OWN_COLUMNS;
                    column < WIDTH)
                    visit(column, sums[i / OWN_COLUMNS][i % OWN_COLUMNS]);
            barrier_sync(barrier, WARPGROUP);
        };
        barrier_sync(barrier, WARPGROUP);
        if (own_column() == 0)
            all.counts[sharer()] = count;
        for_own_columns([&](int column, channel_sums &own) {
            if (sharer() == 0)
                all.centres[column] = own.centre;
        });
        for_own_columns([&](int column, channel_sums &own) {
            if (STATISTICS)
                own.move_to(all.centres[column], count);
            all.sums[sharer()][column] = {own.first, own.second};
        });
#pragma unroll 1
        for (int column = threadIdx.x % WARPGROUP;
             column < lesser(WIDTH, args.columns.length - corner.column); column += WARPGROUP) {
            float4 total = {0, 0, all.centres[column], 0};
#pragma unroll
            for (int i = 0; i < SHARERS; i++) {
                total.x += all.sums[i][column].x;
                total.y += all.sums[i][column].y;
                total.w += all.counts[i];
            }
            const int64_t channel = (int64_t)corner.group * args.columns.length + corner.column + column;
            part_of(args.late, sample, channel, part) = total;
        }
        if (BY_SAMPLE) /* the buffers are used again */
            barrier_sync(barrier, WARPGROUP);
    }
};
