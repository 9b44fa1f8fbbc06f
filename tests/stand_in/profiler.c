// Drives a profiler plugin through NCCL's C interface, in the order in which NCCL does. These variables change it:
//   STAND_IN_VERSION   the interface's version to ask the plugin for
//   STAND_IN_LATE      create and launch on other threads, the latter after the call, as for a non-blocking communicator
//   STAND_IN_INIT_ALL  create on another thread and launch within the call, as for one of ncclCommInitAll's
//   STAND_IN_SILENT    the function, such as Broadcast, whose launch and tuning are not reported
//   STAND_IN_COPIES    the function that runs on copy engines
//   STAND_IN_STUCK     never finish connecting to the peers of a send or a receive
#include "stand_in.h"

#include <dlfcn.h>

enum { COLL = 2, P2P = 4, GROUP_API = 256, COLL_API = 512, P2P_API = 1024, KERNEL_LAUNCH = 2048, CE_COLL = 4096 };
enum { GROUP_START_ENDS = 23, GROUP_END_BEGINS = 24 };
enum { LATE_US = 20000 };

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
} Description;

typedef struct {
    Text name;
    int (*init)(void **, uint64_t, int *, Text, int, int, int, void *);
    int (*start)(void *, void **, Description *);
    int (*stop)(void *);
    int (*state)(void *, int, void *);
    int (*finalize)(void *);
} Plugin;

// A call, with the plugin's handles for it and for its launch.
typedef struct { Call call; void *handle, *launch; } Told;
typedef struct { int count; Told *calls; Batch *batch; } Plan;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static void *library;
static Plugin *plugin;
static int mask, comms;
static pthread_t late;
static Plan captured;
static _Thread_local Plan plan;
static _Thread_local void *group;

static void add(Plan *plan, Told told) {
    plan->calls = realloc(plan->calls, (plan->count + 1) * sizeof told);
    plan->calls[plan->count++] = told;
}

static bool is_named(const Told *told, Text variable) {
    return getenv(variable) && !strcmp(getenv(variable), told->call.function);
}

static void *start(Comm *comm, Description event) {
    void *handle = (void *)-2;  // the plugin must set it
    if (!plugin || !(mask & event.type)) return NULL;
    if (plugin->start(comm->profiler, &handle, &event)) abort();
    return handle;
}

static void stop(void *handle) {
    if (handle && plugin->stop(handle)) abort();
}

// NCCL takes no call before it has launched the last.
static void settle(void) {
    if (late) pthread_join(late, NULL), late = 0;
}

typedef struct { Comm *comm; int device, status; } Joining;

static void *join(void *argument) {
    Joining *joining = argument;
    Comm *comm = joining->comm;
    if (joining->device >= 0) cuCtxSetCurrent(joining->device + 1);
    joining->status = plugin->init(&comm->profiler, comm->id, &mask, NULL, 1, comm->size, comm->rank, ncclGetVersion);
    return NULL;
}

int profiler_comm_created(Comm *comm) {
    Text path = getenv("NCCL_PROFILER_PLUGIN");
    pthread_mutex_lock(&loading);
    if (comms++ == 0 && path && (library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        char name[48];
        snprintf(name, sizeof name, "ncclProfiler_v%ld", setting("STAND_IN_VERSION", 5));
        if (!(plugin = dlsym(library, name))) abort();
    }
    pthread_mutex_unlock(&loading);
    if (!plugin) return OK;
    Joining joining = {comm, -1};
    if (getenv("STAND_IN_LATE") || getenv("STAND_IN_INIT_ALL")) {
        pthread_t thread;
        joining.device = current_device();
        pthread_create(&thread, NULL, join, &joining);
        pthread_join(thread, NULL);
    } else {
        join(&joining);
    }
    return joining.status;
}

void profiler_comm_destroyed(Comm *comm) {
    settle();
    if (plugin && comm->profiler && plugin->finalize(comm->profiler)) abort();
    comm->profiler = NULL;
    pthread_mutex_lock(&loading);
    if (--comms == 0 && library) dlclose(library), library = plugin = NULL;
    pthread_mutex_unlock(&loading);
}

void profiler_group_started(void) { settle(); }

void profiler_called(const Call *call) {
    static Text types[] = {"ncclInt8",    "Unknown",     "ncclInt32",   "ncclUint32",   "ncclInt64",      "ncclUint64",
                           "ncclFloat16", "ncclFloat32", "ncclFloat64", "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"};
    if (plugin && plan.count == 0 && (group = start(call->comm, (Description){GROUP_API})))
        plugin->state(group, GROUP_START_ENDS, NULL);
    Description event = {is_p2p(call) ? P2P_API : COLL_API, group};
    Text type = (size_t)call->type < sizeof types / sizeof *types ? types[call->type] : "Unknown";
    if (is_p2p(call))
        event.p2p_api = (typeof(event.p2p_api)){call->function, call->count, type, call->stream, call->is_captured};
    else
        event.coll_api =
            (typeof(event.coll_api)){call->function, call->count, type, call->peer, call->stream, call->is_captured};
    void *handle = start(call->comm, event);
    stop(handle);
    add(&plan, (Told){*call, handle});
}

// Last call first, since NCCL sorts them too.
static void tell_of(const Plan *plan, bool of_captured) {
    for (int at = plan->count; at-- > 0;) {
        const Told *told = plan->calls + at;
        if (told->call.is_captured != of_captured || is_named(told, "STAND_IN_SILENT") || is_named(told, "STAND_IN_COPIES"))
            continue;
        Description event = {is_p2p(&told->call) ? P2P : COLL, told->handle};
        if (is_p2p(&told->call)) event.p2p.peer = told->call.peer;
        else event.coll.algorithm = "RING", event.coll.protocol = "LL128";
        stop(start(told->call.comm, event));
    }
}

static void *launch(void *owned) {
    Plan *plan = owned;
    Told *end = plan->calls + plan->count;
    if (getenv("STAND_IN_LATE")) usleep(LATE_US);
    for (Told *told = plan->calls; told < end; told++) {
        while (is_p2p(&told->call) && getenv("STAND_IN_STUCK")) pause();
        uint64_t type = is_named(told, "STAND_IN_COPIES") ? CE_COLL : KERNEL_LAUNCH;
        if (!is_named(told, "STAND_IN_SILENT")) told->launch = start(told->call.comm, (Description){type});
        if (plugin && told->call.is_captured) add(&captured, *told);
    }
    launch_batch(plan->batch);
    for (Told *told = plan->calls; told < end; told++) stop(told->launch);
    tell_of(plan, false);
    free(plan->calls), free(plan);
    return NULL;
}

void profiler_group_ended(Batch *batch) {
    if (group) plugin->state(group, GROUP_END_BEGINS, NULL);
    Plan *owned = NEW(Plan, plan.count, plan.calls, batch);
    if (getenv("STAND_IN_LATE")) pthread_create(&late, NULL, launch, owned);
    else launch(owned);
    stop(group);
    plan = (Plan){0}, group = NULL;
}

// NCCL plans the ops of a graph anew at each of its launches, and not before.
void profiler_graph_launched(void) { tell_of(&captured, true); }
