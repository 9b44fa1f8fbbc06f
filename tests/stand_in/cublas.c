// cuBLAS and cuBLASLt, as far as a linear layer needs them. They compute nothing.
#include "stand_in.h"

#define CREATES(name) GIVES(name, void *, malloc(1))

CREATES(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmStridedBatched)

CREATES(cublasLtCreate)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmul)

// The descriptors are the real library's, which needs no GPU for them.
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    return *found = 1, OK;
}
