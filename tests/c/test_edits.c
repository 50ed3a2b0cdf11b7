/* A family never sees an edit or a step of an epilogue that it does not list: the planner stages those.
 *
 * Each family is tried without the nonlinear edits and the epilogue too. With the argument "cuda", the
 * test runs on the emulator, whose memory is the host's. */
#include "plan/choose.h"
#include "plan/registry.h"
#include "support/check.h"
#include "support/device.h"
#include "tensor/scalar.h"

enum { CHANNELS = 16, PIXELS = 32 };

static _Alignas(CG_MAX_ALIGNMENT) uint8_t stored[CHANNELS][PIXELS];
static _Alignas(CG_MAX_ALIGNMENT) uint16_t weights[CHANNELS][CHANNELS], bias[CHANNELS];
static _Alignas(CG_MAX_ALIGNMENT) float result[CHANNELS][PIXELS];

/* Bytes in memory, multiplied as bfloat16 by the identity, with a bias of 2. */
static cg_problem problem_on(cg_device device) {
    const int64_t image[CG_AXES] = {1, CHANNELS, 1, 1, PIXELS},
                  filters[CG_AXES] = {CHANNELS, CHANNELS, 1, 1, 1};
    cg_problem problem = {.op = CG_OP_FORWARD,
                          .device = device,
                          .threads = cg_backend_of(device)->threads(1),
                          .groups = 1,
                          .stride = {1, 1, 1},
                          .dilation = {1, 1, 1}};
    problem.x.view = cg_view_dense(stored, CG_BFLOAT16, image, CG_CHANNELS_FIRST);
    problem.x.storage = CG_STORED_UINT8;
    problem.x.codes = (const char *)stored;
    problem.x.coefficients[CG_SHIFT] = (cg_coefficient){CG_COEFFICIENT_NUMBER, .number = 1};
    problem.w = cg_view_dense(weights, CG_BFLOAT16, filters, CG_CHANNELS_FIRST);
    problem.y.view = cg_view_dense(result, CG_FLOAT32, image, CG_CHANNELS_FIRST);
    problem.epilogue.bias =
        cg_view_dense(bias, CG_BFLOAT16, (int64_t[]){1, CHANNELS, 1, 1, 1}, CG_CHANNELS_FIRST);
    for (int c = 0; c < CHANNELS; c++) {
        cg_scalar_store(weights[c], CG_BFLOAT16, c, 1);
        cg_scalar_store(bias, CG_BFLOAT16, c, 2);
        for (int i = 0; i < PIXELS; i++)
            stored[c][i] = (uint8_t)(c + i);
    }
    return problem;
}

static void check_route(const cg_request *request, const cg_route *route, const cg_problem *problem) {
    cg_prepared_route ready;
    CHECK_OK(cg_route_prepare(request, route, 0, &ready));
    char *workspace = aligned_alloc(CG_WORKSPACE_ALIGNMENT, (size_t)request->limit);
    memset(result, 0xff, sizeof result);
    CHECK_OK(cg_route_run(&ready, problem, workspace, NULL));
    for (int c = 0; c < CHANNELS; c++)
        for (int i = 0; i < PIXELS; i++)
            CHECK(result[c][i] == (float)(c + i + 1 + 2));
    free(workspace);
    cg_route_release(&ready);
}

/* Returns whether the family serves the problem. */
static bool check_family(const cg_engine_info *engine, cg_family family, const cg_problem *problem) {
    cg_engine_info alone = *engine;
    alone.families = (const cg_family *const[]){&family, NULL};
    cg_request request = {*problem, .limit = CG_DEFAULT_WORKSPACE_LIMIT / 16};
    cg_problem_strip(&request.problem);
    cg_routes routes = {0};
    cg_routes_add_engine(&request, &alone, &routes);
    if (routes.count == 0)
        return false;
    CHECK(!(routes.list[0].staging & CG_STAGING_X) == !!(family.edits & CG_EDIT_COSTLY));
    CHECK(family.epilogue || routes.list[0].staging & CG_STAGING_EPILOGUE);
    check_route(&request, &routes.list[0], problem);
    return true;
}

int main(int count, char **words) {
    if (count > 1 && strcmp(words[1], "cuda") == 0)
        device_use_cuda();
    const cg_device device = device_in_use();
    const cg_problem problem = problem_on(device);
    int served = 0;
    CHECK_OK(cg_backend_of(device)->enter(device.index));
    for (const cg_engine_info *const *engine = cg_engines; *engine; engine++) {
        if ((*engine)->id == CG_ENGINE_CUDNN || cg_engine_probe((*engine)->id, device) != CG_OK)
            continue;
        for (const cg_family *const *family = (*engine)->families; *family; family++) {
            cg_family plainer = **family;
            plainer.epilogue = 0;
            plainer.edits &= ~(unsigned)CG_EDIT_NONLINEAR;
            served += check_family(*engine, **family, &problem) && check_family(*engine, plainer, &problem);
        }
    }
    cg_backend_of(device)->leave();
    CHECK(served >= (device.kind == CG_DEVICE_CPU ? 3 : 1));
    return EXIT_SUCCESS;
}
