// NCCL's communicators: the ways to create one, its state, and its end.
#include "stand_in.h"

#include <limits.h>
#include <sys/random.h>

enum { UNSET = INT_MIN, NO_COLOR = -1, BYTES_A_RANK = 16 << 20 };

typedef struct { char bytes[128]; } UniqueId;
// The start of ncclConfig_t.
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cga_cluster_size, min_ctas, max_ctas;
    const char *net_name;
    int split_share;
} Config;
typedef struct { int color, key; } Choice;

// For a split, `parent` is set, and the child's size and rank are not yet known.
typedef struct { Comm *comm, *parent, **out; int split; Choice choice; int device; } Creation;

static const Config NO_CONFIG = {sizeof(Config), 0xcafebeef, 0, UNSET, UNSET, UNSET, UNSET, NULL, UNSET};
static const double UNTIL_CREATED = 1e300;

GIVES(ncclGetVersion, int, setting("STAND_IN_NCCL_VERSION", 22809))

const char *ncclGetErrorString(int error) { return error == INVALID_ARGUMENT ? "invalid argument" : "invalid usage"; }
const char *ncclGetLastError(Comm *comm) { return "message truncated"; }

int ncclGetUniqueId(UniqueId *id) { return getrandom(id, sizeof *id, 0) == sizeof *id ? OK : INVALID_USAGE; }
int ncclCommCount(Comm *comm, int *size) { return *size = comm->size, OK; }
int ncclCommUserRank(Comm *comm, int *rank) { return *rank = comm->rank, OK; }

static bool is_in_progress(Comm *comm) { return comm->ready_at_ms > now_ms(); }
static void stay_in_progress(Comm *comm) {
    comm->ready_at_ms = comm->is_blocking ? 0 : now_ms() + setting("STAND_IN_IN_PROGRESS_MS", 0);
}

int ncclCommGetAsyncError(Comm *comm, int *error) {
    return *error = is_in_progress(comm) ? IN_PROGRESS : comm->error, OK;
}
int refusal(Comm *comm) { return is_in_progress(comm) ? INVALID_ARGUMENT : comm->error; }
int finish_call(Comm *comm) { return stay_in_progress(comm), is_in_progress(comm) ? IN_PROGRESS : OK; }

// Returns once every rank has come, with each one's choice, or the communicator is aborted.
static void meet(Comm *comm, char channel, int number, Choice own, Choice *all) {
    for (int to = 0; to < comm->size; to++)
        post((Address){comm->id, channel, number, comm->rank, to}, &own, sizeof own);
    for (int from = 0, polls = 0; from < comm->size; from++) {
        Address address = {comm->id, channel, number, from, comm->rank};
        while (collect(address, &all[from], sizeof own) == NOT_READY && !comm->is_aborted) pause_polling(&polls);
    }
}

// The ranks of one colour are in the order of their keys, and then of their ranks in the parent.
static void place_in_split(Creation *creation) {
    Choice own = creation->choice, all[MAX_RANKS] = {0};
    meet(creation->parent, 's', creation->split, own, all);
    for (int rank = 0; rank < creation->parent->size; rank++) {
        if (all[rank].color != own.color) continue;
        creation->comm->size++;
        creation->comm->rank += all[rank].key < own.key || (all[rank].key == own.key && rank < creation->parent->rank);
    }
}

static void log_created(Comm *comm) {
    static const char *host;  // NCCL too reads it only once
    if (!host) host = strdup(getenv("NCCL_HOSTID") ?: "unset");
    log_call("created", ",\"comm\":\"%016lx\",\"size\":%d,\"rank\":%d,\"host\":\"%s\",\"is_blocking\":%s", comm->id,
             comm->size, comm->rank, host, comm->is_blocking ? "true" : "false");
    for (char **variable = environ; *variable; variable++)
        if (!strncmp(*variable, "NCCL_", 5) && !strpbrk(*variable, "\"\\\n"))
            log_call("getenv", ",\"variable\":\"%.1000s\"", *variable);
}

static void *create(void *work) {
    Creation *creation = work;
    Comm *comm = creation->comm, *parent = creation->parent;
    if (parent) place_in_split(creation);
    else if (moves_data()) meet(comm, 'i', 0, creation->choice, (Choice[MAX_RANKS]){0});
    if (creation->choice.color != NO_COLOR) {
        log_created(comm);
        sleep(setting("STAND_IN_CREATION_S", 0));
        take_memory((size_t)BYTES_A_RANK * comm->size);  // as if all of them were on this GPU
        comm->error = profiler_comm_created(comm);
        stay_in_progress(comm);
        if (parent) *creation->out = comm;
    }
    if (parent) stay_in_progress(parent);
    free(creation);
    return NULL;
}

static void *create_on_device(void *work) {
    cuCtxSetCurrent(((Creation *)work)->device + 1);
    return create(work);
}

// As in NCCL, a split is in progress on the parent, and gives its child only at its end.
static int start(Creation creation, const char *function, const Config *config, const char *details) {
    Comm *comm = creation.comm, *polled = creation.parent ?: comm;
    config = config ?: &NO_CONFIG;
    log_call(function, ",\"comm\":\"%016lx\"%s,\"config\":{\"blocking\":%d,\"cga_cluster_size\":%d,\"min_ctas\":%d,"
             "\"max_ctas\":%d,\"split_share\":%d}", comm->id, details, config->blocking, config->cga_cluster_size,
             config->min_ctas, config->max_ctas, config->split_share);
    if (config->magic != NO_CONFIG.magic || comm->size > MAX_RANKS) return INVALID_ARGUMENT;
    if (config != &NO_CONFIG) comm->is_blocking = config->blocking != 0;
    comm->is_blocking = setting("NCCL_COMM_BLOCKING", comm->is_blocking);
    *creation.out = creation.parent ? NULL : comm;
    creation.device = current_device();
    Creation *work = memcpy(malloc(sizeof creation), &creation, sizeof creation);
    if (polled->is_blocking) return create(work), comm->error;
    polled->ready_at_ms = UNTIL_CREATED;
    in_background(create_on_device, work);
    return IN_PROGRESS;
}

static int init(const char *function, Comm **out, int size, int rank, int id_count, UniqueId *ids, Config *config) {
    char details[32];
    snprintf(details, sizeof details, ",\"ids\":%d", id_count);
    if (rank < 0 || rank >= size || id_count < 1) return INVALID_ARGUMENT;
    Comm *comm = NEW(Comm, hash_of(ids, id_count * sizeof *ids), size, rank, .is_blocking = true);
    return start((Creation){comm, NULL, out}, function, config, details);
}

int ncclCommInitRank(Comm **out, int size, UniqueId id, int rank) {
    return init(__func__, out, size, rank, 1, &id, NULL);
}

int ncclCommInitRankConfig(Comm **out, int size, UniqueId id, int rank, Config *config) {
    return init(__func__, out, size, rank, 1, &id, config);
}

int ncclCommInitRankScalable(Comm **out, int size, int rank, int id_count, UniqueId *ids, Config *config) {
    return init(__func__, out, size, rank, id_count, ids, config);
}

static Comm *new_child(Comm *parent, char way, int number, uint64_t which) {
    uint64_t origin[] = {parent->id, way, number, which};
    return NEW(Comm, hash_of(origin, sizeof origin), .is_blocking = parent->is_blocking);
}

int ncclCommSplit(Comm *parent, int color, int key, Comm **out, Config *config) {
    char details[96];
    snprintf(details, sizeof details, ",\"parent\":\"%016lx\",\"color\":%d,\"key\":%d", parent->id, color, key);
    if (refusal(parent) || color < NO_COLOR) return refusal(parent) ?: INVALID_ARGUMENT;
    int split = parent->splits++;
    Creation creation = {new_child(parent, 's', split, color), parent, out, split, {color, key}};
    return start(creation, __func__, config, details);
}

// Only the ranks that stay call it.
int ncclCommShrink(Comm *parent, int *excluded, int count, Comm **out, Config *config, int flags) {
    char details[64];
    snprintf(details, sizeof details, ",\"parent\":\"%016lx\"", parent->id);
    uint64_t excluded_set = 0;
    for (int at = 0; at < count; at++) excluded_set |= 1UL << excluded[at];
    if (excluded_set >> parent->rank & 1) return INVALID_ARGUMENT;
    Comm *comm = new_child(parent, 'x', parent->shrinks++, excluded_set);
    comm->size = parent->size - count;
    comm->rank = parent->rank - __builtin_popcountl(excluded_set & ((1UL << parent->rank) - 1));
    return start((Creation){comm, NULL, out}, __func__, config, details);
}

int ncclCommFinalize(Comm *comm) { return finish_call(comm); }

int ncclCommDestroy(Comm *comm) {
    if (!comm) return OK;
    log_call(__func__, ",\"comm\":\"%016lx\"", comm->id);
    return profiler_comm_destroyed(comm), OK;
}

// It ends the communicator's ops, wherever they are.
int ncclCommAbort(Comm *comm) {
    if (!comm || atomic_exchange(&comm->is_aborted, true)) return OK;
    log_call(__func__, ",\"comm\":\"%016lx\"", comm->id);
    return profiler_comm_destroyed(comm), OK;
}

int cuMemAlloc_v2(char **address, size_t bytes);

int ncclMemAlloc(char **address, size_t bytes) {
    int status = cuMemAlloc_v2(address, bytes);
    return log_call("allocated", ",\"address\":%lu,\"bytes\":%zu", (uintptr_t)*address, bytes), status;
}

SUCCEEDS(ncclMemFree)

static int register_as(const char *kind, Comm *comm, void *buffer, size_t bytes, void **handle) {
    log_call("registered", ",\"as\":\"%s\",\"size\":%d,\"address\":%lu,\"bytes\":%zu", kind, comm->size,
             (uintptr_t)buffer, bytes);
    return *handle = buffer, OK;
}

int ncclCommRegister(Comm *comm, void *buffer, size_t bytes, void **handle) {
    return register_as("buffer", comm, buffer, bytes, handle);
}

// Where the GPUs cannot have a window, NCCL succeeds and gives none.
int ncclCommWindowRegister(Comm *comm, void *buffer, size_t bytes, void **window, int flags) {
    if ((uintptr_t)buffer % 4096) return INVALID_ARGUMENT;
    if (setting("STAND_IN_NO_WINDOWS", 0)) return *window = NULL, OK;
    return register_as(flags & 1 ? "symmetric window" : "window", comm, buffer, bytes, window);
}

SUCCEEDS(ncclCommWindowDeregister)
SUCCEEDS(ncclCommDeregister)
