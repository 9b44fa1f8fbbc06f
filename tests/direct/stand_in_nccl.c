// Stands in for NCCL where there is no GPU. It moves no data, and drives a profiler plugin through the C interface in
// the order in which NCCL does. These variables change what it does:
//   STAND_IN_VERSION   the interface's version to ask the plugin for
//   STAND_IN_LATE      launch on another thread, after the call has returned, as a non-blocking communicator does
//   STAND_IN_STUCK     never finish connecting to the peers of a send or a receive
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

enum { COLL = 2, P2P = 4, GROUP_API = 256, COLL_API = 512, P2P_API = 1024, KERNEL_LAUNCH = 2048 };
enum { GROUP_START_ENDS = 23, GROUP_END_BEGINS = 24 };

typedef const char *Text;
typedef struct {
    uint64_t type;
    void *parent;
    int rank;
    union {
        struct { Text func; size_t count; Text type; int root; void *stream; bool captured; } coll_api;
        struct { Text func; size_t count; Text type; void *stream; bool captured; } p2p_api;
        struct { uint64_t seq; Text func; void *in, *out; size_t count; int root; Text type; uint8_t channels, warps;
                 Text algorithm, protocol; } coll;
        struct { Text func; void *buffer; Text type; size_t count; int peer; } p2p;
    };
} Event;

typedef struct {
    Text name;
    int (*init)(void **, uint64_t, int *, Text, int, int, int, void *);
    int (*start)(void *, void **, Event *);
    int (*stop)(void *);
    int (*state)(void *, int, void *);
    int (*finalize)(void *);
} Plugin;

typedef struct { char bytes[128]; } Id;
typedef struct { void *context; } Comm;
typedef struct { Comm *comm; void *call; bool is_p2p, captured; int peer; } Task;
typedef struct { int count; Task tasks[64]; } Plan;

static void *library;
static Plugin *plugin;
static int mask, comms;
static pthread_t late;
static Plan captured;
static __thread Plan plan;
static __thread int depth;
static __thread void *group;

static void *start(Comm *comm, Event event) {
    void *handle = (void *)-2; // the plugin must set it
    if (!plugin || !(mask & event.type)) return NULL;
    if (plugin->start(comm->context, &handle, &event)) abort();
    return handle;
}

static void stop(void *handle) {
    if (handle && plugin->stop(handle)) abort();
}

int ncclGetVersion(int *version) { *version = 22809; return 0; }

int ncclGetUniqueId(Id *id) { return getrandom(id, sizeof *id, 0) != sizeof *id; }

int ncclCommInitRank(Comm **comm, int size, Id id, int rank) {
    Text path = getenv("NCCL_PROFILER_PLUGIN"), version = getenv("STAND_IN_VERSION");
    if (comms++ == 0 && path && (library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        char name[32];
        snprintf(name, sizeof name, "ncclProfiler_v%s", version ? version : "5");
        if (!(plugin = dlsym(library, name))) abort();
    }
    uint64_t hash;
    memcpy(&hash, id.bytes, sizeof hash);
    *comm = calloc(1, sizeof **comm);
    return plugin ? plugin->init(&(*comm)->context, hash, &mask, NULL, 1, size, rank, (void *)ncclGetVersion) : 0;
}

static void settle(void) {
    if (late) pthread_join(late, NULL);
    late = 0;
}

int ncclCommDestroy(Comm *comm) {
    settle();
    if (plugin && comm->context && plugin->finalize(comm->context)) abort();
    if (--comms == 0 && library) dlclose(library), library = plugin = NULL;
    free(comm);
    return 0;
}

// Last call first, since NCCL sorts them too.
static void tell_of(const Plan *plan) {
    for (const Task *task = plan->tasks + plan->count; task-- > plan->tasks;) {
        Event event = {task->is_p2p ? P2P : COLL, task->call};
        if (task->is_p2p) event.p2p.peer = task->peer;
        else event.coll.algorithm = "RING", event.coll.protocol = "LL128";
        stop(start(task->comm, event));
    }
}

static void *launch(void *owned) {
    Plan *plan = owned;
    for (Task *task = plan->tasks; task < plan->tasks + plan->count; task++) {
        while (task->is_p2p && getenv("STAND_IN_STUCK")) pause();
        if (getenv("STAND_IN_LATE")) usleep(20000);
        stop(start(task->comm, (Event){KERNEL_LAUNCH}));
        if (task->captured) captured.tasks[captured.count++] = *task;
    }
    if (!plan->tasks[0].captured) tell_of(plan);
    free(plan);
    return NULL;
}

// NCCL plans the ops of a graph anew at each of its launches, and not before.
int standInGraphLaunch(void) { tell_of(&captured); return 0; }

int ncclGroupStart(void) { settle(); depth++; return 0; }

int ncclGroupEnd(void) {
    if (--depth > 0 || plan.count == 0) return 0;
    if (group) plugin->state(group, GROUP_END_BEGINS, NULL);
    Plan *owned = memcpy(malloc(sizeof plan), &plan, sizeof plan);
    if (getenv("STAND_IN_LATE")) pthread_create(&late, NULL, launch, owned);
    else launch(owned);
    stop(group);
    plan.count = 0;
    return 0;
}

static int call(Text func, size_t count, int type, int other, Comm *comm, void *stream) {
    static Text types[] = {"ncclInt8", "Unknown", "ncclInt32", "ncclUint32", "ncclInt64", "ncclUint64",
                           "ncclFloat16", "ncclFloat32", "ncclFloat64", "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"};
    bool is_p2p = !strcmp(func, "Send") || !strcmp(func, "Recv");
    int (*is_capturing)(void *) = stream ? dlsym(RTLD_DEFAULT, "standInIsCapturing") : NULL;
    bool in_graph = is_capturing && is_capturing(stream);
    ncclGroupStart();
    if (plan.count == 0 && (group = start(comm, (Event){GROUP_API}))) plugin->state(group, GROUP_START_ENDS, NULL);
    Event event = {is_p2p ? P2P_API : COLL_API, group};
    if (is_p2p) event.p2p_api = (typeof(event.p2p_api)){func, count, types[type], stream, in_graph};
    else event.coll_api = (typeof(event.coll_api)){func, count, types[type], other, stream, in_graph};
    void *handle = start(comm, event);
    stop(handle);
    plan.tasks[plan.count++] = (Task){comm, handle, is_p2p, in_graph, other};
    return ncclGroupEnd();
}

#define BUFFERS void *in, void *out, size_t n, int type
#define ON Comm *comm, void *stream
int ncclAllReduce(BUFFERS, int op, ON) { return call("AllReduce", n, type, 0, comm, stream); }
int ncclReduceScatter(BUFFERS, int op, ON) { return call("ReduceScatter", n, type, 0, comm, stream); }
int ncclAllGather(BUFFERS, ON) { return call("AllGather", n, type, 0, comm, stream); }
int ncclBroadcast(BUFFERS, int root, ON) { return call("Broadcast", n, type, root, comm, stream); }
int ncclReduce(BUFFERS, int op, int root, ON) { return call("Reduce", n, type, root, comm, stream); }
int ncclSend(void *in, size_t n, int type, int peer, ON) { return call("Send", n, type, peer, comm, stream); }
int ncclRecv(void *out, size_t n, int type, int peer, ON) { return call("Recv", n, type, peer, comm, stream); }
int standInCall(Text func, size_t n, int type, int root, ON) { return call(func, n, type, root, comm, stream); }
