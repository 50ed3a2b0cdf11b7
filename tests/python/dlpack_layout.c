/* Compiles only if the binding's DLPack declarations agree with the header that PyTorch ships. */
#include "../../python/binding/dlpack.h"

#include <ATen/dlpack.h>
#include <stddef.h>

#define SAME_VALUE(ours, theirs) _Static_assert((int)(ours) == (int)(theirs), #ours)
#define SAME_FIELD(our_type, ours, their_type, theirs)                                                       \
    _Static_assert(offsetof(our_type, ours) == offsetof(their_type, theirs) &&                               \
                       sizeof(((our_type *)0)->ours) == sizeof(((their_type *)0)->theirs),                   \
                   #ours)

SAME_VALUE(CG_DL_MAJOR_VERSION, DLPACK_MAJOR_VERSION);
SAME_VALUE(CG_DL_CPU, kDLCPU);
SAME_VALUE(CG_DL_CUDA, kDLCUDA);
SAME_VALUE(CG_DL_CUDA_HOST, kDLCUDAHost);
SAME_VALUE(CG_DL_CUDA_MANAGED, kDLCUDAManaged);
SAME_VALUE(CG_DL_INT, kDLInt);
SAME_VALUE(CG_DL_FLOAT, kDLFloat);
SAME_VALUE(CG_DL_BFLOAT, kDLBfloat);
SAME_VALUE(CG_DL_BOOL, kDLBool);

SAME_VALUE(sizeof(cg_dl_tensor), sizeof(DLTensor));
SAME_VALUE(0, offsetof(DLManagedTensor, dl_tensor));
SAME_FIELD(cg_dl_tensor, data, DLTensor, data);
SAME_FIELD(cg_dl_tensor, device_kind, DLTensor, device.device_type);
SAME_FIELD(cg_dl_tensor, device_index, DLTensor, device.device_id);
SAME_FIELD(cg_dl_tensor, rank, DLTensor, ndim);
SAME_FIELD(cg_dl_tensor, code, DLTensor, dtype.code);
SAME_FIELD(cg_dl_tensor, bits, DLTensor, dtype.bits);
SAME_FIELD(cg_dl_tensor, lanes, DLTensor, dtype.lanes);
SAME_FIELD(cg_dl_tensor, shape, DLTensor, shape);
SAME_FIELD(cg_dl_tensor, strides, DLTensor, strides);
SAME_FIELD(cg_dl_tensor, byte_offset, DLTensor, byte_offset);

#if DLPACK_MINOR_VERSION >= 3 /* the first with the exchange table */
SAME_FIELD(cg_dl_exchange, major, DLPackExchangeAPI, header.version.major);
SAME_FIELD(cg_dl_exchange, older, DLPackExchangeAPI, header.prev_api);
SAME_FIELD(cg_dl_exchange, describe, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_FIELD(cg_dl_exchange, current_stream, DLPackExchangeAPI, current_work_stream);
#endif
