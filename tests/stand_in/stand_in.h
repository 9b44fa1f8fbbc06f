// One library that stands in for the CUDA driver, the CUDA runtime, cuBLAS and NCCL. README.md says how to use it.
//
// Device memory is host memory. A stream is a queue of work, which the calling thread does at once if it can, and a
// thread of the stream's own otherwise. So, as on a GPU, an op that lacks a peer holds up its stream and not the host.
// Handles are never freed, since queued work may still use them.
//
// A replay of threads loads a private copy of the library as each rank's NCCL. All that those copies share with the
// driver is therefore behind a handle, and not in a global.
#pragma once
#define _GNU_SOURCE

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0 };
enum { INVALID_CONTEXT = 201, NOT_READY = 600, UNJOINED = 904, ISOLATION = 905, CAPTURED_EVENT = 907 };  // CUDA's
enum { INVALID_ARGUMENT = 4, INVALID_USAGE = 5, IN_PROGRESS = 7 };                                       // NCCL's

#define SUCCEEDS(name) int name(void) { return OK; }
#define GIVES(name, type, value) int name(type *out) { *out = value; return OK; }
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

// What follows is the library's own. A preloaded library must not lend such plain names to the whole process.
#pragma GCC visibility push(hidden)

// support.c
double now_ms(void);
long setting(const char *name, long otherwise);
bool moves_data(void);
uint64_t hash_of(const void *bytes, size_t size);
void in_background(void *(*function)(void *), void *argument);
// Sleeps between two polls, the longer the more there have been. `polls` begins at 0.
void pause_polling(int *polls);
// Appends a JSON object to STAND_IN_LOG. `format` gives its other members, each after a comma.
__attribute__((format(printf, 2, 3))) void log_call(const char *function, const char *format, ...);

// devices.c
int current_device(void);
void take_memory(size_t bytes);

// streams.c
typedef struct Stream Stream;
typedef struct Event Event;
typedef struct Graph Graph;
// Does what can be done now of a piece of work, and says whether it is finished.
typedef bool Attempt(void *work, Stream *stream);
// A handle may also be that of the default stream.
Stream *stream_of(Stream *handle);
int stream_number(Stream *stream);
// `work` is from malloc, and is freed when it is finished.
void enqueue(Stream *stream, Attempt *attempt, void *work);
void keep_busy(Stream *stream, double ms);
bool is_capturing(Stream *stream);
// Adds an op to the capture that is under way, if any. False if `stream` is no part of it.
bool capture_op(Stream *stream);

// fingerprint.c
void launch_fingerprint(Stream *stream, const void *arguments);

// communicators.c
enum { MAX_RANKS = 64 };
typedef struct {
    uint64_t id;  // the same on all its ranks
    int size, rank;
    bool is_blocking;
    atomic_int error;
    atomic_bool is_aborted;
    _Atomic double ready_at_ms;  // until when a non-blocking one answers ncclInProgress
    int splits, shrinks, collectives, sent[MAX_RANKS], received[MAX_RANKS];
    void *profiler;  // profiler.c's
} Comm;
// The error that a call on it gets, or OK.
int refusal(Comm *comm);
// What a call that NCCL would finish in the background returns.
int finish_call(Comm *comm);

// calls.c
typedef struct {
    const char *function;  // NCCL's name for it, less "nccl"
    const void *in;
    void *out;
    size_t count;
    int type, reduction;  // -1 if it reduces nothing
    int peer;             // or the root, or -1
    Comm *comm;
    Stream *stream;  // as the caller gave it
    bool is_captured;
} Call;
// The calls of one outermost group.
typedef struct { int count; Call *calls; } Batch;
bool is_p2p(const Call *call);
// Puts the calls on their streams, and frees the batch.
void launch_batch(Batch *batch);

// graphs.c
// Keeps a batch that the runtime has captured, for the launches of its graph.
void keep_in_graph(const Batch *batch);

// mail.c
typedef struct { uint64_t comm; char channel; int number, from, to; } Address;
void post(Address address, const void *bytes, size_t size);
// NOT_READY until the message is there, and INVALID_USAGE if it is of another size.
int collect(Address address, void *bytes, size_t size);

// transfers.c
typedef struct Transfer Transfer;
Transfer *new_transfer(const Call *call);
// Sends and receives what it can. Gives NOT_READY until it is finished, and is freed when it gives anything else.
int advance(Transfer *transfer);

// reductions.c
size_t type_bytes(int type);
bool can_reduce(int type);
// `parts` holds `count` elements from each of `ranks`, end to end.
void reduce(void *out, const void *parts, size_t count, int ranks, int type, int reduction);

// profiler.c, which drives a profiler plugin as NCCL does. A call outside a group is in one of its own.
int profiler_comm_created(Comm *comm);
void profiler_comm_destroyed(Comm *comm);
void profiler_group_started(void);
void profiler_called(const Call *call);
// The outermost group has ended, with at least one call. This must lead to launch_batch, on any thread.
void profiler_group_ended(Batch *batch);
void profiler_graph_launched(void);

#pragma GCC visibility pop

// The driver's and NCCL's functions that other files call.
int cuCtxSetCurrent(intptr_t context);
int cuCtxSynchronize(void);
int cuDeviceGetAttribute(int *value, int attribute, int device);
int cuDeviceGetCount(int *count);
int cuDeviceGetName(char *name, int size, int device);
int cuDeviceGetUuid_v2(char *uuid, int device);
int cuDriverGetVersion(int *version);
int cuEventCreate(Event **event);
int cuEventElapsedTime(float *ms, Event *start, Event *end);
int cuEventQuery(Event *event);
int cuEventRecord(Event *event, Stream *stream);
int cuEventSynchronize(Event *event);
int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph);
int cuGraphLaunch(Graph *graph);
int cuMemAlloc_v2(char **address, size_t bytes);
int cuMemGetInfo_v2(size_t *free, size_t *total);
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream);
int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, Stream *stream);
int cuStreamBeginCapture_v2(Stream *stream);
int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority);
int cuStreamEndCapture(Stream *stream, Graph **graph);
int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id);
int cuStreamGetPriority(Stream *stream, int *priority);
int cuStreamQuery(Stream *stream);
int cuStreamSynchronize(Stream *stream);
int cuStreamWaitEvent(Stream *stream, Event *event);
int ncclGetVersion(int *version);
