// What runs on a stream besides NCCL: copies, and the replay's three kernels. Only time passes unless data moves.
#include "stand_in.h"

// With no `from`, every byte becomes `value`.
typedef struct { void *to; const void *from; size_t bytes; int value; char staged[]; } Copy;
// The arguments of `fill` and `check`, in the order of verify.ptx.
typedef struct {
    char *address;
    uint64_t count, size;
    char *table;
    uint64_t phase, period, tolerance, *verdict, label;
} Span;

static bool run_copy(void *work, Stream *stream) {
    Copy *copy = work;
    if (copy->from) memmove(copy->to, copy->from, copy->bytes);
    else memset(copy->to, copy->value, copy->bytes);
    return true;
}

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, Stream *stream) {
    if (moves_data()) enqueue(stream, run_copy, NEW(Copy, to, NULL, bytes, value));
    return OK;
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    if (bytes) enqueue(stream, run_copy, NEW(Copy, to, from, bytes));
    return OK;
}

// Both of these take host memory to be pageable: it is read, or written, before they return.
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    Copy *copy = malloc(sizeof *copy + bytes);
    *copy = (Copy){to, copy->staged, bytes};
    memcpy(copy->staged, from, bytes);
    enqueue(stream, run_copy, copy);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    cuMemcpyDtoDAsync_v2(to, from, bytes, stream);
    return cuStreamSynchronize(stream);
}

static bool compute(void *ns, Stream *stream) { return keep_busy(stream, *(uint64_t *)ns / 1e6), true; }
static bool compute_in_graph(void *address, Stream *stream) { return compute(*(uint64_t **)address, stream); }

static char *wanted(Span *span, uint64_t index) {
    return span->table + (index + span->phase) % span->period * span->size;
}

static bool fill(void *work, Stream *stream) {
    Span *span = work;
    for (uint64_t index = 0; index < span->count; index++)
        memcpy(span->address + index * span->size, wanted(span, index), span->size);
    return true;
}

static bool check(void *work, Stream *stream) {
    Span *span = work;
    for (uint64_t index = 0; index < span->count; index++) {
        uint64_t offset = index * span->size;
        if (memcmp(span->address + offset, wanted(span, index), span->size) && span->label + offset < *span->verdict)
            *span->verdict = span->label + offset;
    }
    return true;
}

typedef struct { const char *name; Attempt *run; int arguments; } Kernel;
static const Kernel KERNELS[] = {
    {"compute", compute, 4}, {"compute_in_graph", compute_in_graph, 3}, {"fill", fill, 6}, {"check", check, 9},
    {"fingerprint"}, {NULL}};

SUCCEEDS(cuModuleLoadData)

int cuModuleGetFunction(const Kernel **kernel, void *module, const char *name) {
    enum { NOT_FOUND = 500 };
    for (*kernel = KERNELS; (*kernel)->name; ++*kernel)
        if (!strcmp((*kernel)->name, name)) return OK;
    return NOT_FOUND;
}

int cuLaunchKernel(const Kernel *kernel, int grid_x, int grid_y, int grid_z, int x, int y, int z, int shared_bytes,
                   Stream *stream, uint64_t **arguments) {
    if (!kernel->run) return launch_fingerprint(stream, arguments[0]), OK;
    uint64_t *values = malloc(sizeof(Span));
    for (int at = 0; at < kernel->arguments; at++) values[at] = *arguments[at];
    if (kernel->run == compute) log_call("compute", ",\"ns\":%lu,\"note\":%lu", values[0], values[3]);
    if (kernel->run == compute_in_graph) log_call("compute_in_graph", ",\"note\":%lu", values[2]);
    enqueue(stream, kernel->run, values);
    return OK;
}
