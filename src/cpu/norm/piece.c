#include "cpu/norm/piece.h"

#include <stdalign.h>

#include "cpu/tile.h"

/* The last two bound the terms of a sum in reals. */
enum { TILE_ELEMENTS = 4096, LONGEST_ROW = TILE_ELEMENTS, MOST_LINES_ACROSS = 256 };

cg_pieces cg_pieces_of(const cg_norm_problem *problem) {
    const int64_t *shape = problem->shape;
    cg_pieces self = {problem, cg_simd_for(problem->dtype), cg_norm_runs_across(problem),
                      cg_operand_is_plain(&problem->dy)};
    const cg_view *views[] = {&problem->x, &problem->dy.view, &problem->result};
    const int inner = self.across ? CG_C : CG_W;
    for (size_t i = 0; i < CG_COUNT_OF(views); i++)
        self.in_place = self.in_place && (views[i]->dtype == CG_ABSENT || views[i]->strides[inner] == 1);

    if (self.across) {
        const int64_t even = cg_ceil_div(shape[CG_C], cg_ceil_div(shape[CG_C], CG_SHEET_CHANNELS));
        self.channels = cg_min(cg_round_up(even, CG_MAX_LANES), shape[CG_C]);
        self.stretch =
            self.in_place ? MOST_LINES_ACROSS : cg_min(TILE_ELEMENTS / self.channels, MOST_LINES_ACROSS);
    } else {
        self.stretch = cg_clamp(shape[CG_W], 1, LONGEST_ROW);
        self.channels = cg_min(cg_min(TILE_ELEMENTS / self.stretch, CG_SHEET_CHANNELS), shape[CG_C]);
    }
    self.blocks = cg_ceil_div(shape[CG_C], self.channels);
    self.stretches = cg_ceil_div(shape[CG_W], self.stretch);
    self.count = self.stretches * shape[CG_H] * shape[CG_D] * shape[CG_N];
    return self;
}

static cg_box box_of(const cg_pieces *self, int64_t block, int64_t piece) {
    const int64_t *shape = self->problem->shape;
    const int64_t row = piece / self->stretches, plane = row / shape[CG_H];
    cg_box box = {.start = {plane / shape[CG_D], block * self->channels, plane % shape[CG_D],
                            row % shape[CG_H], piece % self->stretches * self->stretch},
                  .count = {1, 1, 1, 1, 1},
                  .step = {1, 1, 1, 1, 1}};
    box.count[CG_C] = cg_min(self->channels, shape[CG_C] - box.start[CG_C]);
    box.count[CG_W] = cg_min(self->stretch, shape[CG_W] - box.start[CG_W]);
    return box;
}

/* Zeros the positions along one axis of a tile that dy's pick leaves out. */
static void clear_unchosen(const cg_pieces *self, const cg_box *box, const cg_tile *tile, int axis) {
    const cg_pick *pick = &self->problem->dy.picks[axis];
    const int64_t start = box->start[axis], length = box->count[axis];
    bool chosen[TILE_ELEMENTS];
    for (int64_t i = 0; i < length; i++)
        chosen[i] = pick->kind != CG_PICK_INDICES && cg_pick_holds(pick, start + i);
    for (int64_t j = 0; pick->kind == CG_PICK_INDICES && j < pick->count; j++) {
        const int64_t i = cg_pick_entry(pick, j) - start;
        if (i >= 0 && i < length)
            chosen[i] = true;
    }
    cg_box gap = *box;
    for (int64_t i = 0, end = 0; i < length; i = end + 1) {
        for (end = i; end < length && !chosen[end];)
            end++;
        gap.count[axis] = end - i;
        const cg_tile moved = cg_tile_moved(self->simd, *tile, axis, i);
        if (end > i)
            cg_tile_clear(self->simd, &moved, gap.count);
    }
}

static void sweep_sheet(const cg_pieces *self, cg_sheet sheet, double (*totals)[2]) {
    if (!sheet.data[CG_SHEET_X]) { /* dy stands in for it, and only a plain sum or product of that is used */
        sheet.data[CG_SHEET_X] = sheet.data[CG_SHEET_DY];
        sheet.line_steps[CG_SHEET_X] = sheet.line_steps[CG_SHEET_DY];
        sheet.data[CG_SHEET_DY] = totals ? sheet.data[CG_SHEET_DY] : NULL;
    }
    if (totals)
        self->simd->norm_sums(&sheet, totals);
    else
        self->simd->norm_map(&sheet);
}

/* `views` are NULL where the sweep has no use for them. */
static void sweep_in_place(const cg_pieces *self, const cg_view *const *views, const cg_box *box,
                           cg_sheet sheet, double (*totals)[2]) {
    sheet.dtype = self->problem->dtype;
    for (int i = 0; i < CG_SHEET_TENSORS; i++) {
        if (!views[i])
            continue;
        sheet.data[i] = views[i]->data + cg_view_offset(views[i], box->start) * cg_dtype_bytes(sheet.dtype);
        sheet.line_steps[i] = views[i]->strides[self->across ? CG_W : CG_C];
    }
    sweep_sheet(self, sheet, totals);
}

static void sweep_through_tiles(const cg_pieces *self, const cg_view *const *views, const cg_box *box,
                                cg_sheet sheet, double (*totals)[2]) {
    alignas(CG_CACHE_LINE) double x[TILE_ELEMENTS], dy[TILE_ELEMENTS];
    cg_tile tile = {0};
    tile.strides[self->across ? CG_C : CG_W] = 1;
    tile.strides[self->across ? CG_W : CG_C] = sheet.length;
    sheet.dtype = self->simd->dtype;
    for (int i = 0; i < CG_SHEET_TENSORS; i++)
        sheet.line_steps[i] = sheet.length;
    if (views[CG_SHEET_X]) {
        tile.data = sheet.data[CG_SHEET_X] = (char *)x;
        cg_tile_read(self->simd, &(cg_operand){.view = *views[CG_SHEET_X]}, box, &tile);
    }
    if (views[CG_SHEET_DY]) {
        tile.data = sheet.data[CG_SHEET_DY] = (char *)dy;
        cg_tile_read(self->simd, &self->problem->dy, box, &tile);
        for (int axis = 0; axis < CG_AXES; axis++)
            if (self->problem->dy.picks[axis].kind != CG_PICK_ALL)
                clear_unchosen(self, box, &tile, axis);
    }
    tile.data = sheet.data[CG_SHEET_RESULT] = (char *)x;
    sweep_sheet(self, sheet, totals);
    if (views[CG_SHEET_RESULT])
        cg_tile_write(self->simd, views[CG_SHEET_RESULT], box, &tile, false);
}

void cg_pieces_sweep(const cg_pieces *pieces, int64_t block, cg_range range, const void *factors,
                     double (*totals)[2]) {
    const cg_norm_problem *problem = pieces->problem;
    const bool reads_x = totals ? problem->x.dtype != CG_ABSENT : cg_norm_maps_x(problem);
    const cg_view *const views[CG_SHEET_TENSORS] = {reads_x ? &problem->x : NULL,
                                                    problem->backward ? &problem->dy.view : NULL,
                                                    totals ? NULL : &problem->result};
    for (int64_t piece = range.first; piece < range.end; piece++) {
        const cg_box box = box_of(pieces, block, piece);
        const cg_sheet sheet = {.lines = box.count[pieces->across ? CG_W : CG_C],
                                .length = box.count[pieces->across ? CG_C : CG_W],
                                .across = pieces->across,
                                .factors = factors};
        (pieces->in_place ? sweep_in_place : sweep_through_tiles)(pieces, views, &box, sheet, totals);
    }
}
