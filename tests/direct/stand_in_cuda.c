// Stands in for the CUDA driver. A stream reaches each event at once, unless STAND_IN_STUCK is set.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct { double ms; } Event;
typedef struct { int is_capturing; } Stream;

// A device's context is its number plus one.
static __thread intptr_t current, pushed;

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Stand-in %d", device); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device, 16); return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = device + 1; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_open) { *is_open = 1; return 0; }
int cuCtxSetCurrent(intptr_t context) { current = context; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = current; return 0; }
int cuCtxGetDevice(int *device) { *device = current - 1; return current ? 0 : 201; }
int cuCtxPushCurrent_v2(intptr_t context) { pushed = current, current = context; return 0; }
int cuCtxPopCurrent_v2(intptr_t *context) { *context = current, current = pushed; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = 1 << 30; return 0; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = malloc(size); return 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }

int cuStreamCreate(Stream **stream, unsigned flags) { *stream = calloc(1, sizeof **stream); return 0; }
int cuStreamSynchronize(Stream *stream) { return 0; }
int cuStreamGetPriority(Stream *stream, int *priority) { *priority = 0; return 0; }
int cuStreamBeginCapture_v2(Stream *stream, int mode) { stream->is_capturing = 1; return 0; }
int cuStreamEndCapture(Stream *stream, void **graph) { stream->is_capturing = 0; return 0; }
int standInIsCapturing(Stream *stream) { return stream->is_capturing; }

int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, uint64_t *id) {
    *status = stream && stream->is_capturing, *id = 1;
    return 0;
}

int cuEventCreate(Event **event, unsigned flags) { *event = calloc(1, sizeof **event); return 0; }
int cuEventQuery(Event *event) { return getenv("STAND_IN_STUCK") ? 600 : 0; }
int cuEventElapsedTime(float *ms, Event *from, Event *to) { *ms = to->ms - from->ms; return 0; }

int cuEventRecord(Event *event, Stream *stream) {
    struct timespec now;
    if (stream && stream->is_capturing) abort(); // a marker must never become part of the job's graph
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return 0;
}
