// Stands in for both the CUDA driver and NCCL, so that the nccl backend can be tested without a GPU.
// No data moves and no rank waits for another. An all-reduce is over at once, unless its count asks for a fault. A
// kernel takes as many ns as its first argument says. A capture is held to the driver's rules.
// What a test may want to know goes to standard error, in lines that begin with "stand-in", or for creations and
// messages to the file STAND_IN_LOG. STAND_IN_GPUS has a letter for each GPU, which is its UUID.

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// The counts, as in test_supervision.py.
enum { NEVER_ENDS = 1001, GIVEN_UP = 1002, KILLS = 1003 };
enum { OK = 0, INVALID_USAGE = 5, NOT_READY = 600, UNJOINED = 904, ISOLATION = 905, CAPTURED_EVENT = 907 };
enum { COMMUNICATOR_BYTES = 16 << 20 };

// In a capture, `ops` has a bit for each op that a stream or an event comes after.
typedef struct { atomic_bool is_stuck; double busy_until; int capture; uint64_t ops; } Stream;
typedef struct { _Atomic double ms; int capture; uint64_t ops; } Event;  // ms is negative if it never happens
typedef struct { atomic_int error; int rank; } Comm;
typedef struct { char bytes[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking, cga_cluster_size, min_ctas, max_ctas; } Config;

static int captures, capture, captured_ops;
static size_t used_bytes;

#define DOES_NOTHING(name) int name(void) { return OK; }
#define GIVES(name, type, value) int name(type* out) { *out = value; return OK; }

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static const char* gpus(void) { return getenv("STAND_IN_GPUS") ? getenv("STAND_IN_GPUS") : "a"; }

#define LOG(...) do { \
    int file = getenv("STAND_IN_LOG") ? open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600) : -1; \
    if (file >= 0) dprintf(file, __VA_ARGS__), close(file); \
} while (0)

static double later(double a, double b) { return a > b ? a : b; }
static bool is_capturing(Stream* stream) { return capture && stream->capture == capture; }

static int wait_until(double ms) {
    while (ms < 0 || now_ms() < ms) usleep(100);
    return OK;
}

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuDevicePrimaryCtxRetain)
DOES_NOTHING(cuGraphDestroy)
DOES_NOTHING(cuGraphExecDestroy)
DOES_NOTHING(cuMemAlloc_v2)
DOES_NOTHING(cuMemsetD8Async)
DOES_NOTHING(cuModuleGetFunction)
DOES_NOTHING(cuModuleLoadData)
GIVES(cuDeviceGetAttribute, int, 132)
GIVES(cuDeviceGetCount, int, strlen(gpus()))
GIVES(cuDriverGetVersion, int, 12000)
GIVES(cuEventCreate, Event*, calloc(1, sizeof(Event)))

int cuDeviceGet(int* device, int index) {
    *device = index;
    return OK;
}

int cuDeviceGetUuid_v2(char* uuid, int device) {
    *uuid = gpus()[device];
    return OK;
}

int cuDeviceGetName(char* name) {
    strcpy(name, "stand-in");
    return OK;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    if (getenv("STAND_IN_CREATION_S")) usleep(300 * 1000);  // so a rank is quiet for a moment after its creation
    *total = 1L << 36;
    *free = *total - used_bytes;
    return OK;
}

int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
    if (priority) fprintf(stderr, "stand-in: priority %d\n", priority);
    *stream = calloc(1, sizeof(Stream));
    return OK;
}

int cuLaunchKernel(void* kernel, int gx, int gy, int gz, int x, int y, int z, int shared, Stream* stream, uint64_t** args) {
    stream->busy_until = later(stream->busy_until, now_ms()) + *args[0] / 1e6;
    return OK;
}

int cuEventRecord(Event* event, Stream* stream) {
    event->capture = is_capturing(stream) ? capture : 0;
    event->ops = stream->ops;
    event->ms = stream->is_stuck ? -1 : later(stream->busy_until, now_ms());
    return OK;
}

int cuEventElapsedTime(float* ms, Event* start, Event* end) {
    *ms = end->ms - start->ms;
    return end->ms < 0 || end->ms > now_ms() ? NOT_READY : OK;
}

int cuStreamWaitEvent(Stream* stream, Event* event) {
    if (event->capture != capture) return event->capture ? CAPTURED_EVENT : ISOLATION;
    stream->ops = (is_capturing(stream) ? stream->ops : 0) | event->ops;
    stream->capture = capture;
    stream->busy_until = later(stream->busy_until, event->ms);
    if (event->ms < 0) stream->is_stuck = true;
    return OK;
}

int cuEventSynchronize(Event* event) { return event->capture ? CAPTURED_EVENT : wait_until(event->ms); }
int cuStreamSynchronize(Stream* stream) { return wait_until(stream->is_stuck ? -1 : stream->busy_until); }
int cuStreamQuery(Stream* stream) { return stream->is_stuck || stream->busy_until > now_ms() ? NOT_READY : OK; }

int cuStreamBeginCapture_v2(Stream* stream) {
    stream->capture = capture = ++captures;
    stream->ops = captured_ops = 0;
    return OK;
}

// A graph is its number of ops.
int cuStreamEndCapture(Stream* stream, intptr_t* graph) {
    capture = 0;
    *graph = captured_ops;
    return stream->ops == (1UL << captured_ops) - 1 ? OK : UNJOINED;
}

int cuGraphInstantiateWithFlags(intptr_t* ready, intptr_t graph) {
    fprintf(stderr, "stand-in: captured %d ops\n", (int)(*ready = graph));
    return OK;
}

int cuGraphLaunch(intptr_t ready) {
    fprintf(stderr, "stand-in: launched %d ops\n", (int)ready);
    return OK;
}

DOES_NOTHING(ncclAllGather)
DOES_NOTHING(ncclBroadcast)
DOES_NOTHING(ncclCommAbort)
DOES_NOTHING(ncclGroupEnd)
DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclRedOpCreatePreMulSum)
DOES_NOTHING(ncclReduce)
DOES_NOTHING(ncclReduceScatter)
GIVES(ncclGetVersion, int, 22809)

const char* ncclGetErrorString(void) { return "invalid usage"; }
const char* ncclGetLastError(void) { return "message truncated"; }

int ncclGetUniqueId(UniqueId* id) {
    static int made;
    snprintf(id->bytes, sizeof id->bytes, "%d-%p-%d", getpid(), (void*)&made, made++);
    return OK;
}

int ncclSend(const void* from, size_t count, int type, int peer, Comm* comm) {
    LOG("send %d %d %zu\n", comm->rank, peer, count);
    return OK;
}

int ncclRecv(void* to, size_t count, int type, int peer, Comm* comm) {
    LOG("recv %d %d %zu\n", peer, comm->rank, count);
    return OK;
}

int ncclCommInitRank(Comm** comm, int ranks, UniqueId id, int rank) {
    static const char* host;  // NCCL too reads it only once
    if (!host) host = strdup(getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "unset");
    LOG("create %s %d %d %s\n", id.bytes, ranks, rank, host);
    const char* seconds = getenv("STAND_IN_CREATION_S");
    if (seconds) sleep(atoi(seconds));
    extern char** environ;
    for (char** variable = environ; *variable; variable++)
        if (!strncmp(*variable, "NCCL_", 5)) fprintf(stderr, "stand-in: %s\n", *variable);
    used_bytes += COMMUNICATOR_BYTES * ranks;  // all of them are on this GPU
    *comm = calloc(1, sizeof(Comm));
    (*comm)->rank = rank;
    return OK;
}

int ncclCommInitRankConfig(Comm** comm, int ranks, UniqueId id, int rank, Config* config) {
    if (config->magic != 0xcafebeef) return INVALID_USAGE;
    fprintf(stderr, "stand-in: max_ctas %d\n", config->max_ctas);
    return ncclCommInitRank(comm, ranks, id, rank);
}

int ncclCommGetAsyncError(Comm* comm, int* error) {
    *error = comm->error;
    return OK;
}

// As in NCCL, the call that causes an error succeeds, and every later one on its communicator returns that error.
int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, Comm* comm, Stream* stream) {
    if (comm->error) return comm->error;
    if (capture && !is_capturing(stream)) return INVALID_USAGE;
    if (capture) stream->ops |= 1UL << captured_ops++;
    if (count == KILLS) raise(SIGKILL);
    if (count == GIVEN_UP) comm->error = INVALID_USAGE;
    if (count == GIVEN_UP || count == NEVER_ENDS) stream->is_stuck = true;
    return OK;
}
