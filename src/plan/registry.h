/* The engines and backends of this build. */
#ifndef CG_PLAN_REGISTRY_H
#define CG_PLAN_REGISTRY_H

#include "plan/family.h"
#include "tensor/backend.h"

/* Ends with NULL. A device's last engine serves every problem, so its absence is the one that gets reported.
 */
extern const cg_engine_info *const cg_engines[];

/* The engine for a norm or another operation that needs no plan: the `wanted` one, or the device's first. */
cg_status cg_engine_without_plans(cg_engine wanted, cg_device device, const cg_engine_info **engine);

const cg_backend *cg_backend_of(cg_device device);

#endif
