/* A layer that meets a thousand lengths must cause few compiles: each leaves one file in the disk cache. */
#include <glob.h>

#include "../c/support/check.h"
#include "scratch.h"

enum { LENGTHS = 1000, SHORTEST = 40, SPACING = 7, MOST_COMPILES = 8 };

typedef struct layer {
    int64_t batch, channels, groups, taps, stride;
    bool last;
} layer;

/* The last is wide enough that its odd rows are copied, and then sliced. */
static const layer LAYERS[] = {
    {4, 256, 1, 7, 1, false},  {4, 256, 1, 7, 1, true},  {4, 256, 256, 7, 1, false},
    {4, 256, 256, 7, 1, true}, {4, 512, 1, 1, 1, false}, {32, 512, 1, 3, 2, false},
};

static const cg_device GPU = {CG_DEVICE_CUDA, 0};

static cg_tensor tensor_of(int64_t outer, int64_t channels, int64_t length, bool last) {
    cg_tensor tensor = cg_dense_tensor(NULL, CG_BFLOAT16, 3, (const int64_t[]){outer, channels, length});
    tensor.device = GPU;
    if (last) {
        tensor.strides[1] = 1;
        tensor.strides[2] = channels;
    }
    return tensor;
}

static size_t compiles_of(cg_pass pass, const layer *l) {
    scratch cache;
    CHECK(scratch_create(&cache) && setenv("CONVGRAD_CACHE_DIR", cache.folder, 1) == 0);
    for (int64_t length = SHORTEST; length < SHORTEST + LENGTHS * SPACING; length += SPACING) {
        cg_conv conv = CG_CONV_INIT;
        conv.pass = pass;
        conv.engine = CG_ENGINE_CUDA;
        conv.groups = l->groups;
        conv.stride[0] = l->stride;
        conv.input = tensor_of(l->batch, l->channels, length, l->last);
        conv.weight = tensor_of(l->channels, l->channels / l->groups, l->taps, false);
        conv.grad_output = tensor_of(l->batch, l->channels, (length - l->taps) / l->stride + 1, l->last);
        cg_tensor result;
        CHECK_OK(cg_conv_result(&conv, &result));
        conv.result = result;
        cg_plan *plan = NULL;
        CHECK_OK(cg_plan_create(&conv, NULL, &plan));
        cg_plan_destroy(plan);
    }
    glob_t files;
    CHECK(glob(scratch_path(&cache, "*"), 0, NULL, &files) == 0);
    const size_t count = files.gl_pathc;
    globfree(&files);
    scratch_remove(&cache);
    return count;
}

int main(void) {
    for (int pass = CG_FORWARD; pass <= CG_GRAD_WEIGHT; pass++)
        for (size_t i = 0; i < COUNT_OF(LAYERS); i++) {
            const size_t count = compiles_of((cg_pass)pass, &LAYERS[i]);
            printf("pass %d, layer %zu: %zu compiles\n", pass, i, count);
            CHECK(count <= MOST_COMPILES);
        }
    return EXIT_SUCCESS;
}
