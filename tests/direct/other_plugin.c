// A profiler plugin that writes down what it is told, for the version of the interface that -DVERSION gives.
//   OTHER_LOG      the folder for its log, which is named after RANK or else its first rank
//   OTHER_MASK     its activation mask, until set_mask changes that
//   OTHER_CONTEXT  `same` for all communicators, or `null`
//   OTHER_FAULT    `refuses` its first communicator, `errs` at every event, or `drops` the calls' events
// A line names an event by its ancestors, so it shows which handles the plugin was given. They are small numbers.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GROUP, COLL, P2P, PROXY_OP, PROXY_STEP, PROXY_CTRL, KERNEL_CH, NET, GROUP_API, COLL_API, P2P_API };
enum { MOST_EVENTS = 1 << 20, MOST_COMMS = 8, ERROR = 3 };
static const char *const TYPES[] = {"Group", "Coll", "P2p", "ProxyOp", "ProxyStep", "ProxyCtrl", "KernelCh", "Net",
                                    "GroupApi", "CollApi", "P2pApi", "KernelLaunch", "CeColl"};

#if VERSION == 1
typedef uint8_t Name;
#define NAME "%d"
#else
typedef const char *Name;
#define NAME "%s"
#endif

typedef struct {
#if VERSION < 5
    uint8_t type;
#else
    uint64_t type;
#endif
    void *parent;
    int rank;
    union {
        struct { Name func; size_t count; } api;
        // An array of no elements stands for fields that a version lacks.
        struct { uint64_t comm[2 * (VERSION < 4)], seq; Name func; void *in, *out; size_t count; int root; Name type;
                 uint32_t op[VERSION == 1]; size_t traffic[VERSION < 3]; uint8_t channels, warps;
                 Name algorithm, protocol; void *group; } coll;
        struct { uint64_t comm[2 * (VERSION < 4)]; Name func; void *buffer; Name type; size_t count; int peer;
                 uint8_t channels; void *group; } p2p;
        struct { pid_t pid; uint8_t channel; int peer; } proxy_op;
    };
} Event;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *log_file;
static char *events[MOST_EVENTS], comms[MOST_COMMS];
static size_t event_count, comm_count;
static int *mask, counts[16];

static int is(const char *variable, const char *value) { return getenv(variable) && !strcmp(getenv(variable), value); }
static int status(void) { return is("OTHER_FAULT", "errs") ? ERROR : 0; }

static const char *event_named(void *handle) {
    return !handle ? "" : (size_t)handle <= event_count ? events[(size_t)handle] : "stranger";
}

static long comm_named(char *context) { return !context ? 0 : context >= comms && context < comms + MOST_COMMS ? context - comms + 1 : -1; }

void set_mask(int to) { __atomic_store_n(mask, to, __ATOMIC_RELAXED); }

static int init_5(void **context, uint64_t id, int *activation, const char *name, int nodes, int size, int rank, void *logger) {
    if (!log_file) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%d.log", getenv("OTHER_LOG"), getenv("RANK") ? atoi(getenv("RANK")) : rank);
        setlinebuf(log_file = fopen(path, "a"));
        mask = activation, set_mask(atoi(getenv("OTHER_MASK")));
    }
    fprintf(log_file, "init %d of %d\n", rank, size);
    size_t number = comm_count++;
    if (number == 0 && is("OTHER_FAULT", "refuses")) return ERROR;
    *context = is("OTHER_CONTEXT", "null") ? NULL : comms + (is("OTHER_CONTEXT", "same") ? 0 : number);
    return 0;
}

static int init_4(void **context, int *activation, const char *name, uint64_t id, int nodes, int size, int rank, void *logger) {
    return init_5(context, id, activation, name, nodes, size, rank, logger);
}

static int init_1(void **context, int *activation) { return init_5(context, 0, activation, NULL, 0, 0, 0, NULL); }

static int start(void *context, void **handle, Event *event) {
    char details[256] = "", path[1024];
    int type = __builtin_ctzll(event->type);
    pthread_mutex_lock(&lock);
    typeof(event->coll) *coll = &event->coll;
    typeof(event->p2p) *p2p = &event->p2p;
    if (type == GROUP || type == GROUP_API) sprintf(details, "%d", ++counts[type]);
    if (type == COLL_API || type == P2P_API) sprintf(details, NAME ",%zu", event->api.func, event->api.count);
    if (type == COLL)
        sprintf(details, NAME ",%zu," NAME ",%d,%d,%d," NAME "," NAME ",%s", coll->func, coll->count, coll->type, coll->root,
                coll->channels, coll->warps, coll->algorithm, coll->protocol, VERSION < 5 ? "" : event_named(coll->group));
    if (type == P2P)
        sprintf(details, NAME ",%zu," NAME ",%d,%s", p2p->func, p2p->count, p2p->type, p2p->peer,
                VERSION < 5 ? "" : event_named(p2p->group));
    if (type == PROXY_OP) sprintf(details, "%d,%s", event->proxy_op.peer, event->proxy_op.pid == getpid() ? "own" : "pxn");
    snprintf(path, sizeof path, "%s/%s(%s)", event_named(event->parent), TYPES[type], details);
    fprintf(log_file, "start %ld %s\n", comm_named(context), path);
    if (event_count + 1 == MOST_EVENTS) abort();
    events[++event_count] = strdup(path);
    *handle = is("OTHER_FAULT", "drops") && type >= GROUP_API ? NULL : (void *)event_count;
    pthread_mutex_unlock(&lock);
    return status();
}

static int stop(void *handle) {
    fprintf(log_file, "stop %s\n", event_named(handle));
    return status();
}

static int record_state(void *handle, int state, int *argument) {
    int has_argument = (state >= 13 && state <= 18) || (state >= 8 && state <= 12 && VERSION >= 4);
    fprintf(log_file, "state %d %d %s\n", state, has_argument ? *argument : 0, event_named(handle));
    return status();
}

static int finalize(void *context) {
    fprintf(log_file, "finalize %ld\n", comm_named(context));
    return status();
}

__attribute__((destructor)) static void unload(void) {
    if (log_file) fputs("unload\n", log_file);
}

#define JOINED(start, version) start##version
#define TABLE(version) JOINED(ncclProfiler_v, version)
void *TABLE(VERSION)[] = {"other", VERSION < 4 ? (void *)init_1 : VERSION == 4 ? (void *)init_4 : (void *)init_5,
                          start, stop, record_state, finalize};
