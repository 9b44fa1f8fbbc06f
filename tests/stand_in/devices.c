// The driver's devices, contexts and memory.
#include "stand_in.h"

#include <sys/mman.h>

static const size_t TOTAL_BYTES = 1L << 36;
static atomic_size_t used_bytes;
// A device's context is its index plus one.
static _Thread_local intptr_t current, pushed;

static const char *gpus(void) { return getenv("STAND_IN_GPUS") ?: "a"; }

int current_device(void) { return current ? current - 1 : 0; }
void take_memory(size_t bytes) { used_bytes += bytes; }

int cuInit(unsigned flags) {
    while (setting("STAND_IN_DRIVER_HANGS", 0)) pause();
    return OK;
}

GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGetCount, int, strlen(gpus()))
GIVES(cuCtxGetCurrent, intptr_t, current)

int cuDeviceGet(int *device, int index) { return *device = index, OK; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "stand-in"), OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 0, 16), *uuid = gpus()[device], OK; }

// An H100's multiprocessors and compute capability, and no optional feature.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75, MULTICAST_SUPPORTED = 132 };
    *value = attribute == MULTIPROCESSOR_COUNT ? 132 : 0;
    if (attribute == COMPUTE_CAPABILITY_MAJOR) *value = setting("STAND_IN_CAPABILITY", 9);
    if (attribute == MULTICAST_SUPPORTED) *value = setting("STAND_IN_MULTICAST", 0);
    return OK;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { return *context = device + 1, OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { return *flags = 0, *is_active = 1, OK; }
int cuCtxSetCurrent(intptr_t context) { return current = context, OK; }
int cuCtxPushCurrent_v2(intptr_t context) { return pushed = current, current = context, OK; }
int cuCtxGetDevice(int *device) { return *device = current_device(), current ? OK : INVALID_CONTEXT; }

int cuCtxPopCurrent_v2(intptr_t *context) {
    if (context) *context = current;
    current = pushed;
    return OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    if (setting("STAND_IN_CREATION_S", 0)) usleep(300 * 1000);  // so a rank is quiet for a moment after its creation
    *total = TOTAL_BYTES;
    *free = TOTAL_BYTES - used_bytes;
    return OK;
}

// A buffer ends at a page that may not be touched.
int cuMemAlloc_v2(char **address, size_t bytes) {
    size_t page = getpagesize(), room = (bytes + page - 1) / page * page;
    char *start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE)) perror("stand-in: cuMemAlloc"), abort();
    *address = start + room - (bytes + 7) / 8 * 8;
    return OK;
}
