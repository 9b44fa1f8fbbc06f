// torch's kernels. Nearly all do nothing, so a tensor's value is known only if copies and NCCL have made it. Two on
// int64 do run, a vector's sum and the addition of a scalar: with those, `recv_object_list` finds its one object.
#include "stand_in.h"

typedef struct { unsigned x, y, z; } Dim3;
typedef struct { Dim3 grid, block; size_t shared_bytes; Stream *stream; } Configuration;

// The start of ReduceOp, in ATen/native/cuda/Reduce.cuh.
typedef struct {
    int64_t functor, identity;
    int element_bytes, inputs, outputs, rest_of_config[13];
    int input_offsets[101], output_offsets[126];
    const int64_t *source;
    int64_t *target;
} Sum;

// The first three arguments of vectorized_elementwise_kernel, for `tensor + alpha * scalar`.
typedef struct { int count; struct { int64_t scalar, alpha; } functor; struct { int64_t *target, *source; } data; } Add;

typedef struct { const void *function; bool is_sum; } Known;

enum { MAX_KNOWN = 64 };
static Known known[MAX_KNOWN];
static int known_count;
static _Thread_local Configuration pushed;

void __cudaRegisterFunction(void *module, const void *function, char *symbol, const char *name) {
    bool is_sum = strstr(name, "13reduce_kernelI") && strstr(name, "11sum_functorIlllE");
    bool is_add = strstr(name, "29vectorized_elementwise_kernelI") && strstr(name, "21CUDAFunctorOnSelf_addIlE");
    if ((is_sum || is_add) && known_count < MAX_KNOWN) known[known_count++] = (Known){function, is_sum};
}

static bool run_sum(void *work, Stream *stream) {
    Sum *sum = work;
    if (sum->element_bytes != sizeof(int64_t))
        fputs("stand-in: this torch's ReduceOp has another layout\n", stderr), abort();
    if (sum->outputs != 1) return true;
    *sum->target = 0;
    for (int at = 0; at < sum->inputs; at++) *sum->target += (uint64_t)sum->source[at];
    return true;
}

static bool run_add(void *work, Stream *stream) {
    Add *add = work;
    uint64_t term = (uint64_t)add->functor.alpha * add->functor.scalar;
    for (int at = 0; at < add->count; at++) add->data.target[at] = add->data.source[at] + term;
    return true;
}

static Add *new_add(void **arguments) {
    Add *add = NEW(Add, *(int *)arguments[0]);
    memcpy(&add->functor, arguments[1], sizeof add->functor);
    memcpy(&add->data, arguments[2], sizeof add->data);
    return add;
}

int cudaLaunchKernel(const void *function, Dim3 grid, Dim3 block, void **arguments, size_t shared, Stream *stream) {
    for (Known *kernel = known; kernel < known + known_count; kernel++) {
        if (kernel->function != function) continue;
        if (kernel->is_sum) enqueue(stream, run_sum, memcpy(malloc(sizeof(Sum)), arguments[0], sizeof(Sum)));
        else enqueue(stream, run_add, new_add(arguments));
        break;
    }
    return OK;
}

// What the compiler makes of kernel<<<...>>>(...).
int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, Stream *stream) {
    return pushed = (Configuration){grid, block, shared_bytes, stream}, OK;
}

int __cudaPopCallConfiguration(Dim3 *grid, Dim3 *block, size_t *shared_bytes, Stream **stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = pushed.stream, OK;
}

int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, OK; }

int __cudaLaunchKernel(const void *kernel, Dim3 grid, Dim3 block, void **arguments, size_t shared, Stream *stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaLaunchKernelExC)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
