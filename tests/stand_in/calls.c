// NCCL's collectives, messages and groups, and the faults that a test can ask for.
#include "stand_in.h"

#include <signal.h>

// An all-reduce of so many elements gets this fault. __init__.py has the same numbers.
enum { NEVER_ENDS = 1001, GIVEN_UP = 1002, KILLS = 1003 };

// A call on its stream. It is done when it has no transfer left, unless it is stuck.
typedef struct { Comm *comm; Transfer *transfer; bool is_stuck; } Task;
typedef struct { int count; Task tasks[]; } Launch;

static _Thread_local Batch *open_batch;
static _Thread_local int depth;

bool is_p2p(const Call *call) { return !strcmp(call->function, "Send") || !strcmp(call->function, "Recv"); }

static bool asks_for(const Call *call, size_t fault) {
    return call->count == fault && !strcmp(call->function, "AllReduce");
}

// STAND_IN_INCOMPLETE=ReduceScatter:3 chooses a process's third call of ncclReduceScatter.
static bool is_chosen_to_stick(const Call *call) {
    static atomic_int seen;
    const char *choice = getenv("STAND_IN_INCOMPLETE");
    size_t length = strlen(call->function);
    if (!choice || strncmp(choice, call->function, length) || choice[length] != ':') return false;
    return ++seen == atoi(choice + length + 1);
}

static bool run_launch(void *work, Stream *stream) {
    Launch *launch = work;
    bool is_done = true;
    for (Task *task = launch->tasks; task < launch->tasks + launch->count; task++) {
        if (task->comm->is_aborted) continue;
        int status = task->transfer ? advance(task->transfer) : OK;
        if (status != NOT_READY) task->transfer = NULL;
        if (status == INVALID_USAGE) task->comm->error = status;
        task->is_stuck |= status == INVALID_USAGE;
        is_done &= !task->transfer && !task->is_stuck;
    }
    return is_done;
}

static Task new_task(const Call *call) {
    if (asks_for(call, KILLS)) raise(SIGKILL);
    bool is_stuck = is_chosen_to_stick(call) || asks_for(call, NEVER_ENDS) || asks_for(call, GIVEN_UP);
    // As in NCCL, the call that causes an error succeeds, and every later one on its communicator returns that error.
    if (asks_for(call, GIVEN_UP)) call->comm->error = INVALID_USAGE;
    return (Task){call->comm, moves_data() && !is_stuck ? new_transfer(call) : NULL, is_stuck};
}

// The calls of a batch that share a stream make progress together.
void launch_batch(Batch *batch) {
    keep_in_graph(batch);
    Call *end = batch->calls + batch->count;
    for (Call *first = batch->calls; first < end; first++) {
        if (!first->comm || first->is_captured) continue;
        Launch *launch = calloc(1, sizeof(Launch) + batch->count * sizeof(Task));
        for (Call *call = first; call < end; call++) {
            if (call->stream != first->stream) continue;
            launch->tasks[launch->count++] = new_task(call);
            call->comm = NULL;
        }
        enqueue(first->stream, run_launch, launch);
    }
    free(batch->calls), free(batch);
}

static void start_group(void) {
    if (depth++) return;
    open_batch = NEW(Batch, 0);
    profiler_group_started();
}

static int end_group(void) {
    if (--depth) return OK;
    if (!open_batch->count) return free(open_batch), OK;
    int status = OK;
    for (int at = 0; at < open_batch->count; at++) status = finish_call(open_batch->calls[at].comm) ?: status;
    profiler_group_ended(open_batch);
    return status;
}

int ncclGroupStart(void) {
    log_call("ncclGroupStart", "%s", "");
    return start_group(), OK;
}

int ncclGroupEnd(void) {
    log_call("ncclGroupEnd", "%s", "");
    return depth ? end_group() : INVALID_USAGE;
}

static int make(Call call) {
    char name[64];
    snprintf(name, sizeof name, "nccl%s", call.function);
    log_call(name, ",\"comm\":\"%016lx\",\"rank\":%d,\"count\":%zu,\"type\":%d,\"reduction\":%d,\"peer\":%d,"
             "\"stream\":%d", call.comm->id, call.comm->rank, call.count, call.type, call.reduction, call.peer,
             stream_number(call.stream));
    int error = refusal(call.comm);
    if (error) return error;
    if (moves_data() && (call.peer >= call.comm->size || (call.reduction >= 0 && !can_reduce(call.type))))
        return INVALID_ARGUMENT;
    if (!capture_op(call.stream)) return INVALID_USAGE;
    call.is_captured = is_capturing(call.stream);
    start_group();
    open_batch->calls = realloc(open_batch->calls, (open_batch->count + 1) * sizeof call);
    open_batch->calls[open_batch->count++] = call;
    profiler_called(&call);
    return end_group();
}

#define BUFFERS const void *in, void *out, size_t count, int type
#define ON Comm *comm, Stream *stream
#define MAKE(function, in, out, reduction, peer) \
    make((Call){function, in, out, count, type, reduction, peer, comm, stream})

int ncclAllReduce(BUFFERS, int reduction, ON) { return MAKE("AllReduce", in, out, reduction, -1); }
int ncclReduceScatter(BUFFERS, int reduction, ON) { return MAKE("ReduceScatter", in, out, reduction, -1); }
int ncclReduce(BUFFERS, int reduction, int root, ON) { return MAKE("Reduce", in, out, reduction, root); }
int ncclAllGather(BUFFERS, ON) { return MAKE("AllGather", in, out, -1, -1); }
int ncclAlltoAll(BUFFERS, ON) { return MAKE("AlltoAll", in, out, -1, -1); }
int ncclBroadcast(BUFFERS, int root, ON) { return MAKE("Broadcast", in, out, -1, root); }
int ncclGather(BUFFERS, int root, ON) { return MAKE("Gather", in, out, -1, root); }
int ncclScatter(BUFFERS, int root, ON) { return MAKE("Scatter", in, out, -1, root); }
int ncclBcast(void *both, size_t count, int type, int root, ON) { return MAKE("Broadcast", both, both, -1, root); }
int ncclSend(const void *in, size_t count, int type, int peer, ON) { return MAKE("Send", in, NULL, -1, peer); }
int ncclRecv(void *out, size_t count, int type, int peer, ON) { return MAKE("Recv", NULL, out, -1, peer); }

// Any function by its name, with no buffers.
int standInCall(const char *name, size_t count, int type, int peer, ON) {
    return MAKE(strdup(name), NULL, NULL, -1, peer);
}
