#include "cpu/pack.h"

static void regroup(const cg_pairing *p, const cg_tile *tile, const int64_t count[CG_AXES],
                    const cg_channels *channels, bool undo) {
    if (p->lanes != CG_LANES_GROUPS || channels->count == 1)
        return;
    const int64_t *strides = tile->strides;
    for (int64_t n = 0; n < count[CG_N]; n++)
        for (int64_t d = 0; d < count[CG_D]; d++)
            for (int64_t h = 0; h < count[CG_H]; h++)
                for (int64_t group = 0; group < channels->groups; group += p->unit_groups) {
                    const int64_t offset =
                        n * strides[CG_N] + d * strides[CG_D] + h * strides[CG_H] + group * channels->count;
                    p->simd->regroup(tile->data + offset * p->simd->bytes, count[CG_W], strides[CG_W],
                                     channels->count, undo);
                }
}

static void clear_channels(const cg_pairing *p, cg_tile tile, cg_box box, int64_t first, int64_t end) {
    if (first >= end)
        return;
    tile = cg_tile_moved(p->simd, tile, CG_C, first);
    tile.padded = false;
    box.count[CG_C] = end - first;
    cg_tile_clear(p->simd, &tile, box.count);
}

/* With lanes of groups a tile holds every channel, so those not chosen become zeros. */
static void clear_unchosen(const cg_pairing *p, const cg_tile *tile, const cg_box *box,
                           const cg_chosen *chosen, const cg_channels *channels) {
    int64_t next = 0;
    for (int64_t i = 0; i < channels->groups; i++)
        for (int64_t group = channels->group + i, j = 0; j < chosen->counts[group]; j++) {
            const int64_t channel = i * chosen->per_group + chosen->list[group * chosen->per_group + j];
            clear_channels(p, *tile, *box, next, channel);
            next = channel + 1;
        }
    clear_channels(p, *tile, *box, next, box->count[CG_C]);
}

/* The channels of a tile that a kernel touches, to the end of its last vector. */
static int64_t channels_touched(const cg_pairing *p, const cg_channels *channels) {
    if (p->lanes == CG_LANES_GROUPS)
        return cg_round_up(channels->groups, p->unit_groups) * channels->count;
    return (channels->groups - 1) * channels->count + cg_round_up(channels->count, p->column_channels);
}

static void pack_box(const cg_pairing *p, const cg_chosen *chosen, const cg_channels *channels,
                     const cg_box *box, const cg_tile *tile) {
    cg_tile_read(p->simd, chosen->operand, box, tile);
    if (tile->padded)
        clear_channels(p, *tile, *box, cg_round_up(box->count[CG_C], p->simd->lanes),
                       channels_touched(p, channels));
    if (p->lanes == CG_LANES_GROUPS && chosen->list)
        clear_unchosen(p, tile, box, chosen, channels);
    regroup(p, tile, box->count, channels, false);
}

/* Whether the kernels can use the box where it lies: as whole vectors of channels, if they need `vectors`. */
static bool borrow(const cg_pairing *p, const cg_operand *operand, const cg_channels *channels,
                   const cg_box *box, bool vectors, cg_tile *tile) {
    if (p->lanes == CG_LANES_PIXELS || operand->view.strides[CG_C] != 1 || cg_operand_has_terms(operand) ||
        operand->picks[CG_C].kind != CG_PICK_ALL)
        return false;
    if (vectors && (channels_touched(p, channels) != box->count[CG_C] ||
                    (p->lanes == CG_LANES_GROUPS && channels->count > 1)))
        return false;
    return cg_tile_borrow(p->simd, &operand->view, box, tile);
}

cg_tile cg_pack_source(const cg_tiling *t, const cg_site *site, const cg_chosen *chosen,
                       const cg_channels *channels, char *scratch) {
    const cg_pairing *p = &t->pairing;
    const int64_t segments = t->spans[CG_D].segments * t->spans[CG_H].segments * t->spans[CG_W].segments;
    cg_tile tile = t->source;
    tile.data = scratch;
    for (int64_t index = 0; index < segments; index++) {
        int64_t segment[CG_AXES] = {0};
        cg_tile part = tile;
        for (int64_t i = CG_W, rest = index; i >= CG_D; rest /= t->spans[i--].segments) {
            segment[i] = rest % t->spans[i].segments;
            part = cg_tile_moved(p->simd, part, (int)i, segment[i] * t->spans[i].length);
        }
        cg_box box = cg_site_source_box(t, site, segment);
        cg_box_set_channels(&box, channels, chosen->per_group);
        if (segments > 1 || !borrow(p, chosen->operand, channels, &box, tile.padded, &tile))
            pack_box(p, chosen, channels, &box, &part);
    }
    return tile;
}

cg_tile cg_pack_dense(const cg_tiling *t, const cg_site *site, const cg_chosen *chosen,
                      const cg_channels *channels, char *scratch) {
    cg_tile tile = t->dense;
    tile.data = scratch;
    cg_box box = cg_site_dense_box(t, site);
    cg_box_set_channels(&box, channels, chosen->per_group);
    pack_box(&t->pairing, chosen, channels, &box, &tile);
    return tile;
}

cg_tile cg_result_tile(const cg_tiling *t, const cg_site *site, const cg_problem *problem,
                       const cg_channels *channels, char *scratch) {
    cg_tile tile = t->dense;
    tile.data = scratch;
    cg_box box = cg_site_dense_box(t, site);
    cg_box_set_channels(&box, channels, t->pairing.dense_channels);
    if (!problem->accumulate)
        borrow(&t->pairing, cg_pairing_dense(&t->pairing, problem), channels, &box, true, &tile);
    return tile;
}

void cg_unpack_dense(const cg_tiling *t, const cg_site *site, const cg_problem *problem,
                     const cg_channels *channels, const cg_tile *tile) {
    const cg_pairing *p = &t->pairing;
    const cg_view *result = cg_problem_result(problem);
    cg_box box = cg_site_dense_box(t, site);
    cg_box_set_channels(&box, channels, p->dense_channels);
    regroup(p, tile, box.count, channels, true);
    const int64_t phases_apart = p->lanes == CG_LANES_PIXELS ? p->axes[CG_W].phases : 1;
    box.step[CG_W] = phases_apart;
    box.count[CG_W] = cg_ceil_div(box.count[CG_W], phases_apart);
    for (int64_t phase = 0; phase < phases_apart; phase++, box.start[CG_W]++) {
        const cg_tile part = cg_tile_moved(p->simd, *tile, CG_W, phase * t->sizes[CG_W]);
        cg_tile_write(p->simd, result, &box, &part, problem->accumulate);
    }
}

/* Weights of one group, or a bias, with source channels as the batch and dense channels as the channels. */
typedef struct matrix {
    cg_view view;
    int64_t group_stride;
    bool writing, accumulate;
} matrix;

static void move_panel(const cg_pairing *p, const matrix *m, const cg_channels *dense, cg_box box,
                       cg_tile tile) {
    cg_operand operand = {.view = m->view};
    int64_t columns = 1;
    cg_view_advance(&operand.view, dense->group * m->group_stride + dense->first * m->view.strides[CG_C]);
    box.count[CG_C] = dense->count;
    box.channels = dense->list;
    if (p->lanes == CG_LANES_GROUPS) {
        operand.view.strides[CG_C] = m->group_stride;
        box.count[CG_C] = dense->groups;
        columns = dense->count;
    }
    for (int64_t column = 0; column < columns; column++) {
        if (m->writing)
            cg_tile_write(p->simd, &operand.view, &box, &tile, m->accumulate);
        else
            cg_tile_read(p->simd, &operand, &box, &tile);
        cg_view_advance(&operand.view, m->view.strides[CG_C]);
        tile = cg_tile_moved(p->simd, tile, CG_C, p->simd->lanes);
    }
}

static cg_tile panel_tile(const cg_pairing *p, char *data, int64_t source_channels) {
    const int64_t tap = source_channels * p->panel_width, row = tap * p->axes[CG_W].taps;
    return (cg_tile){
        data, {p->panel_width, 1, row * p->axes[CG_H].taps, row, tap}, p->lanes != CG_LANES_PIXELS};
}

static void move_filters(const cg_pairing *p, const cg_view *w, const cg_filters *filters, bool writing,
                         bool accumulate) {
    const int64_t group_rows = p->backward ? p->source_channels : p->dense_channels;
    matrix m = {*w, group_rows * w->strides[CG_N], writing, accumulate};
    m.view.strides[CG_N] = w->strides[p->backward ? CG_N : CG_C];
    m.view.strides[CG_C] = w->strides[p->backward ? CG_C : CG_N];
    const cg_channels *source = &filters->source;
    const cg_tile tile = panel_tile(p, filters->data, source->count);
    cg_box box = cg_box_of(w);
    for (int64_t first = 0; first < source->count; first += box.count[CG_N]) {
        box.start[CG_N] = source->list ? source->list[first] : source->first;
        box.count[CG_N] = source->list ? 1 : source->count;
        move_panel(p, &m, &filters->dense, box, cg_tile_moved(p->simd, tile, CG_N, first));
    }
}

void cg_pack_filters(const cg_pairing *pairing, const cg_view *w, const cg_filters *filters) {
    move_filters(pairing, w, filters, false, false);
}

void cg_unpack_filters(const cg_pairing *pairing, const cg_view *w, const cg_filters *filters,
                       bool accumulate) {
    move_filters(pairing, w, filters, true, accumulate);
}

void cg_pack_bias(const cg_pairing *pairing, const cg_view *bias, const cg_channels *dense, char *data) {
    const matrix m = {.view = *bias, .group_stride = pairing->dense_channels * bias->strides[CG_C]};
    move_panel(pairing, &m, dense, cg_box_of(bias), panel_tile(pairing, data, 1));
}
