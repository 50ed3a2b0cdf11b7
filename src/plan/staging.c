#include "plan/staging.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/arena.h"
#include "plan/finish.h"
#include "plan/registry.h"
#include "tensor/tensor.h"

enum { STAGING_TENSORS = CG_STAGING_X | CG_STAGING_Y | CG_STAGING_W };

unsigned cg_staging_of_result(const cg_problem *problem) {
    if (cg_problem_reduces(problem))
        return CG_STAGING_W;
    return problem->op == CG_OP_FORWARD ? CG_STAGING_Y : CG_STAGING_X;
}

bool cg_staging_applies(unsigned staging, const cg_problem *problem) {
    const bool has_epilogue = cg_epilogue_steps(&problem->epilogue);
    const unsigned tensors = problem->op == CG_OP_BIAS ? CG_STAGING_Y | CG_STAGING_W : STAGING_TENSORS;
    const unsigned read =
        (tensors & ~cg_staging_of_result(problem)) | (has_epilogue ? CG_STAGING_EPILOGUE : 0);
    if (staging & (STAGING_TENSORS | CG_STAGING_EPILOGUE) & ~(tensors | read))
        return false;
    if ((staging & CG_STAGING_CHANNELS_LAST) && !(staging & STAGING_TENSORS))
        return false;
    if ((staging & CG_STAGING_PADDED) && !(staging & CG_STAGING_X))
        return false;
    if ((staging & CG_STAGING_WHOLE_ROWS) && !cg_problem_reduces(problem) &&
        (staging & cg_staging_of_result(problem)))
        return false;
    /* A padded result may cover less than the real one, which would then miss its epilogue. */
    if ((staging & CG_STAGING_PADDED) && problem->op == CG_OP_DATA && has_epilogue &&
        !(staging & CG_STAGING_EPILOGUE))
        return false;
    return !(staging & CG_STAGING_WIDENED) ||
           (cg_dtype_bytes(cg_problem_dtype(problem)) == 2 && (staging & read) == read);
}

/* A piece without terms reads nothing, and needs a staged result only as one term of a sum. */
static unsigned effective(unsigned staging, const cg_problem *problem) {
    if (!cg_problem_has_no_terms(problem))
        return staging;
    return cg_problem_reduces(problem) ? staging & (CG_STAGING_W | CG_STAGING_CHANNELS_LAST) : 0;
}

static bool is_modest(const int64_t shape[CG_AXES], int64_t copies) {
    double count = (double)copies;
    for (int axis = 0; axis < CG_AXES; axis++)
        count *= (double)shape[axis];
    return count <= (double)CG_MAX_ELEMENTS;
}

/* Staged sums come first in the workspace, so that they stay in place from slice to slice. */
static bool stage_sums(const cg_piece *piece, cg_dtype dtype, cg_arena *space, cg_problem *inner) {
    const cg_problem *problem = &piece->problem;
    const int64_t samples =
        problem->per_sample || problem->op == CG_OP_WEIGHT_NORMS ? problem->y.view.shape[CG_N] : 1;
    if (!is_modest(problem->w.shape, samples))
        return false;
    inner->w = cg_arena_take(space, dtype, problem->w.shape, samples);
    inner->op = problem->op == CG_OP_WEIGHT_NORMS ? CG_OP_WEIGHT : problem->op;
    inner->norms = (cg_view){0};
    inner->per_sample = samples > 1;
    inner->sample_stride = samples > 1 ? cg_view_count(&inner->w) : 0;
    inner->compact_rows = inner->compact_columns = false;
    return true;
}

static void write_out_padding(cg_problem *inner) {
    for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++) {
        inner->x.view.shape[CG_D + spatial] =
            (inner->y.view.shape[CG_D + spatial] - 1) * inner->stride[spatial] +
            cg_problem_reach(inner, spatial);
        inner->pad[spatial] = 0;
    }
}

static bool stage_image(bool whole_rows, cg_dtype dtype, cg_arena *space, cg_operand *image) {
    int64_t *shape = image->view.shape;
    if (whole_rows)
        shape[CG_W] = cg_round_up(shape[CG_W], CG_MAX_ALIGNMENT / cg_dtype_bytes(dtype));
    if (!is_modest(shape, 1))
        return false;
    const cg_view staged = cg_arena_take(space, dtype, shape, 1);
    *image = (cg_operand){.view = staged};
    return true;
}

bool cg_staging_lay_out(unsigned staging, const cg_piece *piece, char *workspace, cg_staged *staged) {
    const cg_problem *problem = &piece->problem;
    const bool widened = staging & CG_STAGING_WIDENED, alone = piece->first && piece->last;
    const cg_dtype given = cg_problem_dtype(problem), sums = cg_dtype_of_sums(given);
    const cg_dtype result = cg_problem_result(problem)->dtype, read = widened ? sums : given;
    const cg_dtype written = alone && result == read && problem->op != CG_OP_WEIGHT_NORMS ? read : sums;
    staging = effective(staging, problem);

    cg_problem *inner = &staged->inner;
    *inner = *problem;
    inner->unstaged = staging ? problem : NULL;
    if (staging & cg_staging_of_result(problem))
        inner->accumulate = false;
    else if (!alone && (problem->op == CG_OP_WEIGHT_NORMS || cg_dtype_bytes(result) < cg_dtype_bytes(sums)))
        return false;
    inner->accumulate = inner->accumulate || !piece->first;
    if (widened) /* TF32 holds every 16-bit value exactly */
        inner->allow_tf32 = problem->device.kind == CG_DEVICE_CUDA;
    if (staging & CG_STAGING_EPILOGUE)
        inner->epilogue = (cg_epilogue){0};

    cg_arena space = {workspace, 0,
                      staging & CG_STAGING_CHANNELS_LAST ? CG_CHANNELS_LAST : CG_CHANNELS_FIRST};
    if ((staging & CG_STAGING_W) && !cg_problem_reduces(problem))
        inner->w = cg_arena_take(&space, read, problem->w.shape, 1);
    else if ((staging & CG_STAGING_W) && !stage_sums(piece, written, &space, inner))
        return false;
    if (staging & CG_STAGING_PADDED)
        write_out_padding(inner);
    const bool whole_rows = staging & CG_STAGING_WHOLE_ROWS;
    if ((staging & CG_STAGING_X) &&
        !stage_image(whole_rows, problem->op == CG_OP_DATA ? written : read, &space, &inner->x))
        return false;
    if ((staging & CG_STAGING_Y) &&
        !stage_image(whole_rows, problem->op == CG_OP_FORWARD ? written : read, &space, &inner->y))
        return false;
    staged->bytes = space.used;

    /* Only an operand's own selection tells which rows or columns a compact result has. */
    return !(inner->compact_rows && (staging & CG_STAGING_Y)) &&
           !(inner->compact_columns && (staging & CG_STAGING_X));
}

cg_status cg_staging_copy_in(unsigned staging, const cg_piece *piece, const cg_staged *staged,
                             const cg_queue *queue) {
    const cg_problem *problem = &piece->problem, *inner = &staged->inner;
    const cg_backend *backend = cg_backend_of(queue->device);
    const unsigned read = effective(staging, problem) & ~cg_staging_of_result(problem);
    if (read & CG_STAGING_X) {
        cg_copy copy = {.target = inner->x.view, .source = problem->x};
        for (int spatial = 0; spatial < CG_MAX_SPATIAL; spatial++)
            copy.offset[CG_D + spatial] = problem->pad[spatial] - inner->pad[spatial];
        CG_TRY(backend->copy(queue, &copy));
    }
    if (read & CG_STAGING_Y)
        CG_TRY(backend->copy(queue, &(cg_copy){.target = inner->y.view, .source = problem->y}));
    if (read & CG_STAGING_W)
        CG_TRY(backend->copy(queue, &(cg_copy){.target = inner->w, .source.view = problem->w}));
    return CG_OK;
}

cg_status cg_staging_copy_out(unsigned staging, const cg_piece *piece, const cg_staged *staged,
                              const cg_queue *queue) {
    staging = effective(staging, &piece->problem);
    if ((staging & cg_staging_of_result(&piece->problem)) && piece->last)
        CG_TRY(cg_finish_staged(&piece->problem, &staged->inner, queue));
    return staging & CG_STAGING_EPILOGUE ? cg_finish_epilogue(&piece->problem, queue) : CG_OK;
}

double cg_staging_seconds(unsigned staging, const cg_piece *piece, const cg_staged *staged,
                          const cg_queue *queue) {
    const cg_problem *inner = &staged->inner;
    const struct {
        unsigned flag;
        const cg_view *view;
    } copies[] = {{CG_STAGING_X, &inner->x.view},
                  {CG_STAGING_Y, &inner->y.view},
                  {CG_STAGING_W, &inner->w},
                  {CG_STAGING_EPILOGUE, cg_problem_result(&piece->problem)}};
    double seconds = 0;
    for (size_t i = 0; i < CG_COUNT_OF(copies); i++)
        if (staging & copies[i].flag)
            seconds += cg_backend_of(queue->device)
                           ->copy_seconds(queue, 2.0 * (double)cg_view_bytes(copies[i].view));
    return seconds;
}
