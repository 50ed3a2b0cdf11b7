#include "engines/cuda/copy/pack.h"

#include "base/error.h"
#include "engines/cuda/device/index.h"
#include "engines/cuda/jit/kernel.h"
#include "tensor/packing.h"

enum { THREADS = 256 };

static cg_status launch(const cg_queue *queue, const cg_packing *job, const char *source, const char *name,
                        int64_t threads) {
    const cg_gpu *gpu = cg_gpu_get(queue->device.index);
    cg_defines defines = {0};
    cg_define(&defines, "OPERATION", job->operation);
    cg_define(&defines, "TYPE", job->type);
    cg_define(&defines, "STORAGE", job->storage);
    cg_define(&defines, "MASKS", job->mask != NULL);
    cg_define(&defines, "THREADS", THREADS);
    cg_define(&defines, "COLUMNS", job->operation == CG_PACK && job->blocking.columns > 1);
    const cg_kernel *kernel = NULL;
    CG_TRY(cg_kernel_get(gpu, source, name, &defines, &kernel));
    const cg_launch grid = {cg_looping_grid(gpu, cg_ceil_div(threads, THREADS)), THREADS, .early = true};
    return queue->dry_run ? CG_OK : cg_kernel_launch(kernel, grid, job, queue->stream);
}

cg_status cg_cuda_pack(const cg_queue *queue, const cg_packing *job) {
    static const char general[] = "engines/cuda/copy/pack.cu";
    const int64_t columns = job->blocking.columns, blocks = job->blocking.block_rows * columns;
    const bool has_columns = (job->operation == CG_PACK || job->operation == CG_UNPACK) && columns > 1;
    if (has_columns && columns % CG_OCTET == 0 && job->aligned && job->type != CG_FLOAT64)
        return launch(queue, job, "engines/cuda/copy/pack_columns.cu", "pack_columns", blocks);
    if (has_columns && job->operation == CG_PACK)
        CG_TRY(launch(queue, job, general, "find_levels", blocks));
    return launch(queue, job, general, "pack_codes", cg_ceil_div(job->count, CG_OCTET));
}
