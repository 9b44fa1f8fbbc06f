// The driver's streams, events and graphs. A capture is held to the driver's rules, but a graph's launch runs nothing.
#include "stand_in.h"

typedef struct Queued { Attempt *attempt; void *work; struct Queued *next; } Queued;

// In a capture, `ops` has a bit for each op that a stream or an event comes after.
struct Stream {
    pthread_mutex_t lock;
    Queued *first, *last;
    _Atomic double busy_until_ms;  // a kernel does not hold up the queue, but moves this on
    int number, priority, capture;
    uint64_t ops;
    Stream *older;
};

// One recording of an event, which a wait keeps to even if the event is recorded again.
typedef struct { _Atomic double reached_ms; int capture; uint64_t ops; } Mark;
struct Event { Mark *_Atomic mark; };

static const double NOT_YET = 1e300;
static Stream default_stream = {.lock = PTHREAD_MUTEX_INITIALIZER}, *_Atomic newest_stream = &default_stream;
static atomic_int streams;
static int captures, capture, captured_ops;

static double later(double a, double b) { return a > b ? a : b; }

// 1 and 2 are CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
Stream *stream_of(Stream *handle) { return (uintptr_t)handle > 2 ? handle : &default_stream; }
int stream_number(Stream *stream) { return stream_of(stream)->number; }
void keep_busy(Stream *stream, double ms) { stream->busy_until_ms = later(stream->busy_until_ms, now_ms()) + ms; }

// Does all that can be done now, and says whether the queue is empty. The caller holds the lock.
static bool drain(Stream *stream) {
    for (Queued *head; (head = stream->first) && head->attempt(head->work, stream);) {
        stream->first = head->next;
        free(head->work), free(head);
    }
    return !stream->first;
}

// The stream's thread, which lives for as long as there is a queue.
static void *keep_draining(void *handle) {
    Stream *stream = handle;
    bool is_empty = false;
    for (int polls = 0; !is_empty;) {
        pause_polling(&polls);
        pthread_mutex_lock(&stream->lock);
        Queued *head = stream->first;
        is_empty = drain(stream);
        if (stream->first != head) polls = 0;
        pthread_mutex_unlock(&stream->lock);
    }
    return NULL;
}

void enqueue(Stream *handle, Attempt *attempt, void *work) {
    Stream *stream = stream_of(handle);
    Queued *queued = NEW(Queued, attempt, work);
    pthread_mutex_lock(&stream->lock);
    if (stream->first) {
        stream->last = stream->last->next = queued;
    } else {
        stream->first = stream->last = queued;
        if (!drain(stream)) in_background(keep_draining, stream);
    }
    pthread_mutex_unlock(&stream->lock);
}

static bool reach_mark(void *work, Stream *stream) {
    (*(Mark **)work)->reached_ms = later(stream->busy_until_ms, now_ms());
    return true;
}

static bool wait_for_mark(void *work, Stream *stream) {
    double reached_ms = (*(Mark **)work)->reached_ms;
    if (reached_ms != NOT_YET) stream->busy_until_ms = later(stream->busy_until_ms, reached_ms);
    return reached_ms != NOT_YET;
}

static Mark *new_mark(Stream *stream) {
    Mark *mark = NEW(Mark, NOT_YET, is_capturing(stream) ? capture : 0, stream->ops);
    enqueue(stream, reach_mark, NEW(Mark *, mark));
    return mark;
}

static int synchronize(Mark *mark) {
    for (int polls = 0; mark->reached_ms > now_ms(); pause_polling(&polls))
        if (mark->reached_ms != NOT_YET) polls = 0;
    return OK;
}

int cuStreamCreateWithPriority(Stream **out, unsigned flags, int priority) {
    if (priority) log_call("cuStreamCreateWithPriority", ",\"priority\":%d", priority);
    Stream *stream = NEW(Stream, .lock = PTHREAD_MUTEX_INITIALIZER, .number = ++streams, .priority = priority);
    while (!atomic_compare_exchange_weak(&newest_stream, &stream->older, stream)) continue;
    return *out = stream, OK;
}

int cuStreamCreate(Stream **out, unsigned flags) { return cuStreamCreateWithPriority(out, flags, 0); }
int cuStreamGetPriority(Stream *stream, int *priority) { return *priority = stream_of(stream)->priority, OK; }
int cuStreamSynchronize(Stream *stream) { return synchronize(new_mark(stream_of(stream))); }

int cuStreamQuery(Stream *handle) {
    Stream *stream = stream_of(handle);
    pthread_mutex_lock(&stream->lock);
    bool is_busy = stream->first || stream->busy_until_ms > now_ms();
    pthread_mutex_unlock(&stream->lock);
    return is_busy ? NOT_READY : OK;
}

int cuCtxSynchronize(void) {
    for (Stream *stream = newest_stream; stream; stream = stream->older) cuStreamSynchronize(stream);
    return OK;
}

GIVES(cuEventCreate, Event *, NEW(Event, NEW(Mark, 0)))
SUCCEEDS(cuEventDestroy_v2)

int cuEventRecord(Event *event, Stream *stream) {
    if (is_capturing(stream) && setting("STAND_IN_ABORT_ON_CAPTURED_EVENT", 0)) abort();
    event->mark = new_mark(stream_of(stream));
    return OK;
}

int cuEventSynchronize(Event *event) { return event->mark->capture ? CAPTURED_EVENT : synchronize(event->mark); }

int cuEventQuery(Event *event) {
    return event->mark->reached_ms > now_ms() || setting("STAND_IN_STUCK", 0) ? NOT_READY : OK;
}

static double clock_rate(void) { return 1 + current_device() * setting("STAND_IN_DRIFT_PPM", 0) / 1e6; }

int cuEventElapsedTime(float *ms, Event *start, Event *end) {
    double from = start->mark->reached_ms, to = end->mark->reached_ms;
    return later(from, to) > now_ms() ? NOT_READY : (*ms = (to - from) * clock_rate(), OK);
}

int cuStreamWaitEvent(Stream *handle, Event *event) {
    Stream *stream = stream_of(handle);
    Mark *mark = event->mark;
    if (mark->capture != capture) return mark->capture ? CAPTURED_EVENT : ISOLATION;
    stream->ops = (is_capturing(stream) ? stream->ops : 0) | mark->ops;
    stream->capture = capture;
    enqueue(stream, wait_for_mark, NEW(Mark *, mark));
    return OK;
}

bool is_capturing(Stream *stream) { return capture && stream_of(stream)->capture == capture; }

bool capture_op(Stream *stream) {
    if (is_capturing(stream)) stream_of(stream)->ops |= 1UL << captured_ops++ % 64;
    return !capture || is_capturing(stream);
}

int cuStreamBeginCapture_v2(Stream *stream) {
    stream->capture = capture = ++captures;
    stream->ops = captured_ops = 0;
    return OK;
}

int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id) {
    *status = is_capturing(stream);
    if (id) *id = capture;
    return OK;
}

struct Graph { int ops; };

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    capture = 0;
    if (graph) *graph = NEW(Graph, captured_ops);
    return stream->ops == (captured_ops < 64 ? (1UL << captured_ops) - 1 : ~0UL) ? OK : UNJOINED;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
    log_call("cuGraphInstantiate", ",\"ops\":%d", graph->ops);
    return *executable = graph, OK;
}

int cuGraphLaunch(Graph *graph) {
    log_call("cuGraphLaunch", ",\"ops\":%d", graph ? graph->ops : 0);
    profiler_graph_launched();
    return OK;
}

SUCCEEDS(cuGraphDestroy)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
