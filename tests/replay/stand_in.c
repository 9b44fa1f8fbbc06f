// Stands in for both the CUDA driver and NCCL, so that the nccl backend's supervision can be tested without a GPU.
// No data moves and no rank waits for another. An all-reduce is over at once, unless its count asks for a fault.

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// The counts, as in test_supervision.py.
enum { NEVER_ENDS = 1001, GIVEN_UP = 1002, KILLS = 1003 };
enum { OK = 0, INVALID_USAGE = 5, NOT_READY = 600 };

typedef struct { atomic_bool is_stuck; } Stream;
typedef struct { _Atomic double ms; } Event;  // negative if it never happens
typedef struct { atomic_int error; } Comm;
typedef struct { char bytes[128]; } UniqueId;

#define DOES_NOTHING(name) int name(void) { return OK; }
#define GIVES(name, type, value) int name(type* out) { *out = value; return OK; }

static int wait_for_ever_if(bool is_stuck) {
    while (is_stuck) pause();
    return OK;
}

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuDeviceGet)
DOES_NOTHING(cuDeviceGetUuid_v2)
DOES_NOTHING(cuDevicePrimaryCtxRetain)
DOES_NOTHING(cuMemAlloc_v2)
DOES_NOTHING(cuMemsetD8Async)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDriverGetVersion, int, 12000)
GIVES(cuStreamCreate, Stream*, calloc(1, sizeof(Stream)))
GIVES(cuEventCreate, Event*, calloc(1, sizeof(Event)))

int cuDeviceGetName(char* name) {
    strcpy(name, "stand-in");
    return OK;
}

int cuEventRecord(Event* event, Stream* stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->ms = stream->is_stuck ? -1 : now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return OK;
}

int cuEventElapsedTime(float* ms, Event* start, Event* end) {
    *ms = end->ms - start->ms;
    return end->ms < 0 ? NOT_READY : OK;
}

int cuStreamWaitEvent(Stream* stream, Event* event) {
    if (event->ms < 0) stream->is_stuck = true;
    return OK;
}

int cuEventSynchronize(Event* event) { return wait_for_ever_if(event->ms < 0); }
int cuStreamSynchronize(Stream* stream) { return wait_for_ever_if(stream->is_stuck); }

DOES_NOTHING(ncclAllGather)
DOES_NOTHING(ncclBroadcast)
DOES_NOTHING(ncclCommAbort)
DOES_NOTHING(ncclGetUniqueId)
DOES_NOTHING(ncclGroupEnd)
DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclRecv)
DOES_NOTHING(ncclRedOpCreatePreMulSum)
DOES_NOTHING(ncclReduce)
DOES_NOTHING(ncclReduceScatter)
DOES_NOTHING(ncclSend)
GIVES(ncclGetVersion, int, 22809)

const char* ncclGetErrorString(void) { return "invalid usage"; }
const char* ncclGetLastError(void) { return "message truncated"; }

int ncclCommInitRank(Comm** comm, int ranks, UniqueId id, int rank) {
    const char* seconds = getenv("STAND_IN_CREATION_S");
    if (seconds) sleep(atoi(seconds));
    *comm = calloc(1, sizeof(Comm));
    return OK;
}

int ncclCommGetAsyncError(Comm* comm, int* error) {
    *error = comm->error;
    return OK;
}

// As in NCCL, the call that causes an error succeeds, and every later one on its communicator returns that error.
int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, Comm* comm, Stream* stream) {
    if (comm->error) return comm->error;
    if (count == KILLS) raise(SIGKILL);
    if (count == GIVEN_UP) comm->error = INVALID_USAGE;
    if (count == GIVEN_UP || count == NEVER_ENDS) stream->is_stuck = true;
    return OK;
}
