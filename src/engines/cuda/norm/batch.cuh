/* Where a thread of norm.cu sits, and the packets that it has in flight. */
#pragma once

#include "engines/cuda/norm/packed.cuh"
#include "engines/cuda/reduce/split_k.cuh"

typedef reader<OUTER, EDIT, SELECTS> source;
typedef sum_t<TYPE> sum;

constexpr int RESULT_TYPE = BACKWARD ? TYPE : OUTER;

/* Whether dy must be taken through the activation, whose input is then worked out again. */
constexpr bool RECOMPUTES = BACKWARD && ACTIVATION != CG_ACT_NONE;

/* A thread's columns, each with sums and factors of its own. */
constexpr int OWN = ACROSS ? READ : 1;

/* A position in every image. */
struct place {
    cursor dy;
    index_t in[CG_OTHER_IMAGES] = {};

    /* Along a packet's axis, the selection is applied later. */
    METHOD void step(const cg_norm_args &args, int slot, index_t i, bool of_packet = false) {
        const cg_axis_args &axis = args.dy.axes[slot];
        dy = of_packet ? source::step_unfiltered(dy, axis, i) : source::step(dy, axis, i);
#pragma unroll
        for (int image = 0; image < CG_OTHER_IMAGES; image++)
            in[image] = moved(in[image], i, args.strides[image][slot]);
    }
};

struct thread_place {
    int32_t tile, split;
    team lane; /* the threads that share its columns */
    bool busy;
    index_t column;
    place start;

    METHOD void go_to(const cg_norm_args &args, index_t sample, index_t to_column) {
        column = to_column;
        if (SAMPLES)
            start.step(args, CG_SAMPLE_SLOT, sample);
        start.step(args, CG_COLUMN_SLOT, column, ACROSS);
    }

    DEVICE thread_place of(const cg_norm_args &args, int32_t block) {
        thread_place self;
        self.tile = take_digit(block, args.tiles);
        self.split = block;
        int32_t member = ACROSS ? threadIdx.x : 0, sample = self.tile;
        const int lanes = ACROSS ? (int)args.lanes.value : 1,
                  lane = ACROSS ? take_digit(member, args.lanes) : 0;
        self.lane = {lane, ACROSS ? member : (int)threadIdx.x, ACROSS ? args.members : CG_NORM_THREADS,
                     lanes};
        const int32_t tile = SAMPLES ? take_digit(sample, args.sample_tiles) : self.tile;
        self.go_to(args, sample, ((index_t)tile * lanes + lane) * OWN);
        self.busy =
            self.lane.member < self.lane.size && self.column < (index_t)args.dy.axes[CG_COLUMN_SLOT].length;
        return self;
    }
};

/* What is read for the `Last` time should be the first to leave the caches. */
template <bool Last, int Type, class Offset>
DEVICE void read_packet(bool wanted, const char *data, Offset offset, fetched<Type, READ> &packet) {
    const stored_t<Type> *first = (const stored_t<Type> *)data + offset;
    if (!wanted) {
        packet = {};
    } else if constexpr (Last && sizeof packet == sizeof(uint4)) {
        const uint4 words = __ldcs((const uint4 *)first);
        packet = {{{words.x, words.y, words.z, words.w}}};
    } else {
        packet = fetched<Type, READ>::from(data, offset);
    }
}

/* PACKETS positions of each member of a lane. The loads start in `fetch`, and are waited for when used. */
template <bool ReadsX> struct batch {
    bool inside[PACKETS];
    place at[PACKETS];
    index_t start[PACKETS]; /* along the packet's axis */
    fetched<TYPE, READ> x[PACKETS];
    fetched<OUTER, READ> dy[PACKETS], residual[PACKETS];

    /* A number outside the batches leaves it empty. */
    template <bool Last>
    METHOD void fetch(const cg_norm_args &args, const thread_place &self, index_t number) {
        packet_codes codes[PACKETS];
#pragma unroll
        for (int p = 0; p < PACKETS; p++) {
            index_t position = (number * PACKETS + p) * self.lane.size + self.lane.member;
            inside[p] = self.busy && within(position, (index_t)args.positions);
            at[p] = self.start;
            at[p].dy.live = at[p].dy.live && inside[p];
            start[p] = self.column;
#pragma unroll
            for (int k = 0; k < AXES; k++) {
                const int slot = CG_FASTEST_SLOT - k;
                index_t i = k == AXES - 1 ? position : take_digit(position, args.dy.axes[slot].steps);
                if (k == 0 && !ACROSS)
                    start[p] = i *= READ;
                at[p].step(args, slot, i, k == 0 && !ACROSS);
            }
            if (!SELECTS)
                at[p].dy.live = inside[p];
            if (ReadsX && X_STORAGE)
                codes[p] = packet_codes::at(args, inside[p] ? at[p].in[CG_X] : 0);
            else if (ReadsX)
                read_packet<Last>(inside[p], args.images[CG_X], at[p].in[CG_X], x[p]);
            if (BACKWARD)
                read_packet<Last>(at[p].dy.live, args.dy.data, at[p].dy.source, dy[p]);
            if (RESIDUAL && (BACKWARD || Last))
                read_packet<Last>(inside[p], args.images[CG_RESIDUAL], at[p].in[CG_RESIDUAL], residual[p]);
        }
#pragma unroll
        for (int p = 0; ReadsX && X_STORAGE && p < PACKETS; p++) {
            x[p] = codes[p].decoded(args, inside[p] ? at[p].in[CG_X] : 0);
            x[p] = inside[p] ? x[p] : fetched<TYPE, READ>{};
        }
    }

    METHOD void expand_dy(const cg_norm_args &args, int p, sum (&values)[READ]) const {
        if (BACKWARD)
            source::expand(args.dy, at[p].dy, args.dy.axes[ACROSS ? CG_COLUMN_SLOT : CG_FASTEST_SLOT],
                           start[p], dy[p], values);
    }

    METHOD sum residual_at(int p, int k) const { return RESIDUAL ? residual[p][k] : (sum)-0.0; }
};
