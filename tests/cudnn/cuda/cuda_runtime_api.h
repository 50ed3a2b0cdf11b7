/* Stands in for CUDA's header, of which cuDNN's needs only these two types. */
#include <stddef.h>

typedef struct CUstream_st *cudaStream_t;
typedef struct CUgraph_st *cudaGraph_t;
