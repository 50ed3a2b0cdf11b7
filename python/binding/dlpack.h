/* The part of DLPack's ABI that the binding reads. A test holds it against the real header. */
#ifndef CG_PY_DLPACK_H
#define CG_PY_DLPACK_H

#include <stdint.h>

enum { CG_DL_MAJOR_VERSION = 1 };
enum { CG_DL_CPU = 1, CG_DL_CUDA = 2, CG_DL_CUDA_HOST = 3, CG_DL_CUDA_MANAGED = 13 };
enum { CG_DL_INT = 0, CG_DL_FLOAT = 2, CG_DL_BFLOAT = 4, CG_DL_BOOL = 6 };

/* Also the first member of what a capsule named "dltensor" points to. */
typedef struct cg_dl_tensor {
    void *data;
    int32_t device_kind, device_index;
    int32_t rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* before version 1.2, NULL strides meant row-major */
    uint64_t byte_offset;
} cg_dl_tensor;

/* The C exchange table. Its functions return 0, or -1 with a Python exception set. */
typedef struct cg_dl_exchange {
    uint32_t major, minor;
    const struct cg_dl_exchange *older;
    void (*unused[3])(void);
    int (*describe)(void *array, cg_dl_tensor *tensor); /* may be NULL */
    int (*current_stream)(int32_t device_kind, int32_t device_index, void **stream);
} cg_dl_exchange;

#endif
