// Drives a profiler plugin through NCCL's C interface, in the order in which NCCL does. These variables change it:
//   STAND_IN_VERSION   the newest version of the interface to ask the plugin for
//   STAND_IN_LATE      create and launch on other threads, the latter after the call, as for a non-blocking communicator
//   STAND_IN_INIT_ALL  create on another thread and launch within the call, as for one of ncclCommInitAll's
//   STAND_IN_SILENT    the function, such as Broadcast, whose launch and tuning are not reported
//   STAND_IN_COPIES    the function that runs on copy engines
//   STAND_IN_STUCK     never finish connecting to the peers of a send or a receive
//   STAND_IN_PXN       also run a proxy op for another process, whose context and parent mean nothing here
//   STAND_IN_CHUNKS    after each op, pass so many chunks round a ring, and leave one more each way stuck on channel 1
#include "stand_in.h"

#include <dlfcn.h>

enum { PLAN = 1, COLL = 2, P2P = 4, PROXY_OP = 8, PROXY_STEP = 16, PROXY_CTRL = 32, KERNEL_CH = 64, NET = 128 };
enum { GROUP_API = 256, COLL_API = 512, P2P_API = 1024, KERNEL_LAUNCH = 2048, CE_COLL = 4096 };
enum { STEP_SENDS = 9, CTRL_APPENDS = 17, OP_PROGRESSES = 19, KERNEL_STOPS = 22, GROUP_START_ENDS, GROUP_END_BEGINS };
enum { STEP_WAITS_FOR_GPU = 8, STEP_RECEIVES = 10, STEP_FLUSHES, STEP_IS_READ, STEP_WAITS_FOR_PEER = 20 };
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
                 Text algorithm, protocol; void *plan; } coll;
        struct { Text func; void *buffer; Text type; size_t count; int peer; uint8_t channels; void *plan; } p2p;
        struct { pid_t pid; uint8_t channel; int peer, steps, size, is_send; } proxy_op;
        int step;
        struct { uint8_t channel; uint64_t timer; } kernel;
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

// A call, with the mask as it was then, and the plugin's handles for its group, for it, its launch and its planned op.
typedef struct { Call call; int mask; void *group, *handle, *launch, *op; } Told;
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

// NCCL reports an event if the mask has it or one of its descendants.
static int causes(int type) {
    int of_an_op = PROXY_OP | PROXY_STEP | KERNEL_CH | NET;
    switch (type) {
        case GROUP_API: return ~PROXY_CTRL;
        case COLL_API: return COLL_API | COLL | CE_COLL | of_an_op;
        case P2P_API: return P2P_API | P2P | of_an_op;
        case PLAN: return PLAN | COLL | P2P | of_an_op;
        case COLL: case P2P: return type | of_an_op;
        case PROXY_OP: return PROXY_OP | PROXY_STEP | NET;
        case PROXY_STEP: return PROXY_STEP | NET;
        default: return type;
    }
}

static void *start_in(void *context, int mask, Description event) {
    void *handle = (void *)-2;  // the plugin must set it
    if (!plugin || !(mask & causes(event.type))) return NULL;
    plugin->start(context, &handle, &event);
    return handle;
}

static void *start(const Told *told, Description event) { return start_in(told->call.comm->profiler, told->mask, event); }

static void state(void *handle, int state, uint64_t argument) {
    if (handle) plugin->state(handle, state, state < GROUP_START_ENDS ? &argument : NULL);
}

static Text type_of(const Call *call) {
    static Text types[] = {"ncclInt8",    "Unknown",     "ncclInt32",   "ncclUint32",   "ncclInt64",      "ncclUint64",
                           "ncclFloat16", "ncclFloat32", "ncclFloat64", "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"};
    return (size_t)call->type < sizeof types / sizeof *types ? types[call->type] : "Unknown";
}

static void log_nothing(void) {}

static void stop(void *handle) {
    if (handle) plugin->stop(handle);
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
    joining->status = plugin->init(&comm->profiler, comm->id, &mask, NULL, 1, comm->size, comm->rank, log_nothing);
    return NULL;
}

int profiler_comm_created(Comm *comm) {
    Text path = getenv("NCCL_PROFILER_PLUGIN");
    pthread_mutex_lock(&loading);
    if (comms++ == 0 && path && (library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        char name[48];
        for (long version = setting("STAND_IN_VERSION", 5); !plugin; version--) {
            if (version < 5) abort();
            snprintf(name, sizeof name, "ncclProfiler_v%ld", version);
            plugin = dlsym(library, name);
        }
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
    if (plugin && comm->profiler) plugin->finalize(comm->profiler);
    comm->profiler = NULL;
    pthread_mutex_lock(&loading);
    if (--comms == 0 && library) dlclose(library), library = plugin = NULL;
    pthread_mutex_unlock(&loading);
}

void profiler_group_started(void) { settle(); }

void profiler_called(const Call *call) {
    Told told = {*call, mask};
    if (plan.count == 0) state(group = start(&told, (Description){GROUP_API}), GROUP_START_ENDS, 0);
    Description event = {is_p2p(call) ? P2P_API : COLL_API, told.group = group};
    Text type = type_of(call);
    if (is_p2p(call))
        event.p2p_api = (typeof(event.p2p_api)){call->function, call->count, type, call->stream, call->is_captured};
    else
        event.coll_api =
            (typeof(event.coll_api)){call->function, call->count, type, call->peer, call->stream, call->is_captured};
    stop(told.handle = start(&told, event));
    add(&plan, told);
}

static void *start_op(const Told *told, void *plan) {
    const Call *call = &told->call;
    Description event = {is_p2p(call) ? P2P : COLL, told->handle, call->comm->rank};
    if (is_p2p(call))
        event.p2p = (typeof(event.p2p)){call->function, NULL, type_of(call), call->count, call->peer, 1, plan};
    else
        event.coll = (typeof(event.coll)){3, call->function, NULL, NULL, call->count, call->peer, type_of(call), 1, 16,
                                          "RING", "LL128", plan};
    return start(told, event);
}

// The proxy thread's events, which come after their op has stopped.
static void run_proxy(void *context, int asked, void *op, pid_t pid) {
    void *control = start_in(context, mask, (Description){PROXY_CTRL});
    state(control, CTRL_APPENDS, 2), stop(control);
    void *kernel = start_in(context, asked, (Description){KERNEL_CH, op, .kernel = {0, 100}});
    void *proxy = start_in(context, asked, (Description){PROXY_OP, op, .proxy_op = {pid, 0, 1}});
    state(proxy, OP_PROGRESSES, 0);
    void *step = start_in(context, asked, (Description){PROXY_STEP, proxy});
    state(step, STEP_SENDS, 512);
    stop(start_in(context, asked, (Description){NET, step}));
    stop(step), stop(proxy);
    state(kernel, KERNEL_STOPS, 200), stop(kernel);
}

// As the network transport does it, which repeats a start or a state for as long as the network declines the chunk.
static void move_chunks(const Told *told, void *context, pid_t pid, int channel, int chunks, bool is_stuck) {
    Comm *comm = told->call.comm;
    for (int is_send = pid != getpid(); is_send < 2; is_send++) {
        int peer = (comm->rank + (is_send ? 1 : comm->size - 1)) % comm->size;
        Description whole = {PROXY_OP, told->op, comm->rank, .proxy_op = {pid, channel, peer, chunks, 512, is_send}};
        void *op = start_in(context, told->mask, whole);
        for (int chunk = 0; chunk < chunks; chunk++) {
            Description part = {PROXY_STEP, op, comm->rank, .step = chunk};
            if (!is_send) start_in(context, told->mask, part);
            void *step = start_in(context, told->mask, part);
            if (is_send) state(step, STEP_WAITS_FOR_GPU, 0), state(step, STEP_WAITS_FOR_PEER, 0);
            state(step, is_send ? STEP_WAITS_FOR_PEER : STEP_RECEIVES, 0);
            if (is_stuck) continue;
            state(step, is_send ? STEP_SENDS : STEP_FLUSHES, 512);
            if (!is_send) state(step, STEP_IS_READ, 512);
            stop(step);
        }
        if (!is_stuck) stop(op);
    }
}

// Last call first, since NCCL sorts them too.
static void tell_of(const Plan *plan, bool of_captured) {
    Plan ops = {0};
    for (int at = plan->count; at-- > 0;) {
        const Told *told = plan->calls + at;
        if (told->call.is_captured == of_captured && !is_named(told, "STAND_IN_SILENT") && !is_named(told, "STAND_IN_COPIES"))
            add(&ops, *told);
    }
    if (!ops.count) return;
    Told *end = ops.calls + ops.count;
    void *whole = start(ops.calls, (Description){PLAN});
    for (Told *told = ops.calls; told < end; told++) told->op = start_op(told, whole);
    for (Told *told = ops.calls; told < end; told++) stop(told->op);
    stop(whole);
    for (Told *told = ops.calls; told < end; told++) run_proxy(told->call.comm->profiler, told->mask, told->op, getpid());
    if (getenv("STAND_IN_PXN")) run_proxy((void *)8, mask & (PROXY_OP | PROXY_STEP), (void *)-8, 1);
    for (Told *told = ops.calls; told < end && getenv("STAND_IN_CHUNKS"); told++) {
        move_chunks(told, told->call.comm->profiler, getpid(), 0, setting("STAND_IN_CHUNKS", 0), false);
        move_chunks(told, told->call.comm->profiler, getpid(), 1, 1, true);
        if (getenv("STAND_IN_PXN")) move_chunks(told, (void *)8, 1, 2, 1, false);
    }
    free(ops.calls);
}

static void *launch(void *owned) {
    Plan *plan = owned;
    Told *end = plan->calls + plan->count;
    if (getenv("STAND_IN_LATE")) usleep(LATE_US);
    for (Told *told = plan->calls; told < end; told++) {
        while (is_p2p(&told->call) && getenv("STAND_IN_STUCK")) pause();
        uint64_t type = is_named(told, "STAND_IN_COPIES") ? CE_COLL : KERNEL_LAUNCH;
        void *parent = type == CE_COLL ? told->handle : told->group;
        if (!is_named(told, "STAND_IN_SILENT")) told->launch = start(told, (Description){type, parent});
        if (plugin && told->call.is_captured) add(&captured, *told);
    }
    launch_batch(plan->batch);
    for (Told *told = plan->calls; told < end; told++) stop(told->launch);
    tell_of(plan, false);
    free(plan->calls), free(plan);
    return NULL;
}

void profiler_group_ended(Batch *batch) {
    state(group, GROUP_END_BEGINS, 0);
    Plan *owned = NEW(Plan, plan.count, plan.calls, batch);
    if (getenv("STAND_IN_LATE")) pthread_create(&late, NULL, launch, owned);
    else launch(owned);
    stop(group);
    plan = (Plan){0}, group = NULL;
}

// NCCL plans the ops of a graph anew at each of its launches, and not before.
void profiler_graph_launched(void) { tell_of(&captured, true); }
