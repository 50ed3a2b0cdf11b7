#include "plan/shared_copy.h"

#include "base/error.h"
#include "base/integer.h"
#include "plan/gathering.h"
#include "plan/registry.h"

/* What the kernels keep of the limit. */
static const double LEAST_FREE_SHARE = 0.125;

static bool can_share(cg_call *call, const cg_operand *grad_output, const cg_view *copy, cg_device device) {
    const bool gathers = copy->shape[CG_C] < grad_output->view.shape[CG_C];
    const double bytes = (double)cg_view_count(copy) * (double)cg_dtype_bytes(copy->dtype);
    const double room = (1 - LEAST_FREE_SHARE) * (double)call->conv->workspace_limit -
                        (double)(gathers ? cg_gathering_bytes(call) : call->weight_bytes);
    return cg_pass_reads_grad_output(call->conv->pass) &&
           cg_same_bytes(&call->problem.device, &device, sizeof device) &&
           cg_same_bytes(cg_grad_output_of(call->conv, &call->problem), grad_output, sizeof *grad_output) &&
           bytes > 0 && bytes < (double)CG_MAX_ELEMENTS && bytes + 2 * CG_WORKSPACE_ALIGNMENT <= room;
}

/* With so many of grad_output's channels. */
static bool try_sharing(cg_call_group *self, int64_t channels) {
    const cg_operand given = *cg_grad_output_of(self->calls[0].conv, &self->calls[0].problem);
    cg_view target = given.view;
    target.shape[CG_C] = channels;
    for (int i = 0; i < self->count; i++)
        if (!can_share(&self->calls[i], &given, &target, self->calls[0].problem.device))
            return false;
    target = cg_view_dense(NULL, target.dtype, target.shape, cg_view_layout(&given.view, CG_CHANNELS_FIRST));
    self->shared = (cg_copy){target, given};
    const bool gathers = channels < given.view.shape[CG_C];
    if (gathers)
        self->shared.source.selections[CG_C] = (cg_selection){0};
    for (cg_call *call = self->calls; call < self->calls + self->count; call++) {
        *cg_grad_output_of(call->conv, &call->problem) = cg_operand_over(&given, target);
        call->shared_bytes = cg_round_up(cg_view_bytes(&target), CG_WORKSPACE_ALIGNMENT);
        if (gathers)
            cg_gathering_begin(call, &given.selections[CG_C]);
    }
    return true;
}

void cg_shared_copy_find(cg_call_group *self) {
    self->shared.target.dtype = CG_ABSENT;
    if (self->count < 2 || self->calls[0].problem.device.kind != CG_DEVICE_CUDA)
        return;
    int64_t gathered = cg_gathered_channels(&self->calls[0]);
    for (int i = 1; gathered && i < self->count; i++)
        gathered = cg_gathered_channels(&self->calls[i]) == gathered ? gathered : 0;
    const cg_operand *given = cg_grad_output_of(self->calls[0].conv, &self->calls[0].problem);
    if (!(gathered && try_sharing(self, gathered)) && cg_operand_is_nonlinear(given))
        try_sharing(self, given->view.shape[CG_C]);
}

static cg_status make(cg_call_group *self, const cg_queue *queue, char *workspace) {
    const cg_call *first = &self->calls[0];
    if (cg_call_gathers(first) && !queue->dry_run)
        CG_TRY(cg_gathering_resolve(first, queue, workspace));
    self->shared.target.data = workspace;
    self->shared.gather[CG_C] = cg_gathering_list(first, workspace);
    return cg_backend_of(queue->device)->copy(queue, &self->shared);
}

cg_status cg_shared_copy_make(cg_call_group *self, void *workspace, void *stream, bool dry_run) {
    if (self->shared.target.dtype == CG_ABSENT)
        return CG_OK;
    const cg_queue queue = cg_queue_for(&self->calls[0].problem, stream, dry_run);
    const cg_backend *backend = cg_backend_of(queue.device);
    CG_TRY(backend->enter(queue.device.index));
    const cg_status status = make(self, &queue, dry_run ? NULL : cg_align_workspace(workspace));
    backend->leave();
    return status;
}
