// The CUDA 13 runtime, as far as torch uses it, on top of the driver.
#include "stand_in.h"

#include <dlfcn.h>

// The start of cudaDeviceProp.
typedef struct {
    char name[256], uuid[16], luid[8];
    unsigned luid_node_mask;
    size_t memory, shared_memory_per_block;
    int registers_per_block, warp_size;
    size_t pitch;
    int threads_per_block, block_limits[3], grid_limits[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
    int multiprocessors, features[2], texture_and_surface_limits[39];
    size_t surface_alignment;
    int concurrent_kernels, ecc, pci_bus, pci_device, pci_domain, tcc_driver, async_engines, unified_addressing;
    int memory_bus_width, l2_cache, persisting_l2_cache, threads_per_multiprocessor;
} Properties;

int cudaGetDeviceProperties(Properties *out, int device) {
    size_t free;
    *out = (Properties){.shared_memory_per_block = 48 << 10, .registers_per_block = 1 << 16, .warp_size = 32,
                        .threads_per_block = 1024, .block_limits = {1024, 1024, 64},
                        .grid_limits = {INT32_MAX, 65535, 65535}, .major = 9, .multiprocessors = 132,
                        .pci_bus = device, .threads_per_multiprocessor = 2048};
    cuDeviceGetName(out->name, sizeof out->name, device);
    cuDeviceGetUuid_v2(out->uuid, device);
    return cuMemGetInfo_v2(&free, &out->memory);
}

// The runtime binds a thread to its device's context at the first call that needs one.
int cudaSetDevice(int device) { return cuCtxSetCurrent(device + 1); }
int cudaGetDevice(int *device) { return cudaSetDevice(*device = current_device()); }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    return cuDeviceGetAttribute(value, attribute, device);
}
int cudaDeviceGetPCIBusId(char *id, int size, int device) { return snprintf(id, size, "0000:%02x:00.0", device), OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -3, OK; }
int cudaDeviceSynchronize(void) { return cuCtxSynchronize(); }
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)

static int succeed(void) { return OK; }

// torch asks for a whole table of the driver's functions at once, and calls few of them.
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *status) {
    if (status) *status = OK;
    return *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed, OK;
}

int cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo_v2(free, total); }
int cudaMalloc(char **address, size_t bytes) { return cuMemAlloc_v2(address, (bytes + 511) / 512 * 512); }
int cudaHostAlloc(char **address, size_t bytes) { return cudaMalloc(address, bytes); }
int cudaMemsetAsync(void *to, int value, size_t bytes, Stream *stream) {
    return cuMemsetD8Async(to, value, bytes, stream);
}
GIVES(cudaPointerGetAttributes, int, 0)  // its first field: the memory is not pinned
SUCCEEDS(cudaFree)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int direction, Stream *stream) {
    enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
    if (direction == HOST_TO_DEVICE) return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
    return (direction == DEVICE_TO_HOST ? cuMemcpyDtoHAsync_v2 : cuMemcpyDtoDAsync_v2)(to, from, bytes, stream);
}

int cudaStreamCreateWithPriority(Stream **out, unsigned flags, int priority) {
    return cuStreamCreateWithPriority(out, flags, priority);
}
int cudaStreamCreateWithFlags(Stream **out, unsigned flags) { return cuStreamCreateWithPriority(out, flags, 0); }
int cudaStreamGetPriority(Stream *stream, int *priority) { return cuStreamGetPriority(stream, priority); }
int cudaStreamQuery(Stream *stream) { return cuStreamQuery(stream); }
int cudaStreamSynchronize(Stream *stream) { return cuStreamSynchronize(stream); }
int cudaStreamWaitEvent(Stream *stream, Event *event) { return cuStreamWaitEvent(stream, event); }
int cudaStreamIsCapturing(Stream *stream, int *status) { return cuStreamGetCaptureInfo_v2(stream, status, NULL); }
int cudaStreamGetCaptureInfo(Stream *stream, int *status, uint64_t *id) {
    return cuStreamGetCaptureInfo_v2(stream, status, id);
}
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

int cudaEventCreateWithFlags(Event **event) { return cuEventCreate(event); }
int cudaEventRecord(Event *event, Stream *stream) { return cuEventRecord(event, stream); }
int cudaEventRecordWithFlags(Event *event, Stream *stream) { return cuEventRecord(event, stream); }
int cudaEventQuery(Event *event) { return cuEventQuery(event); }
int cudaEventSynchronize(Event *event) { return cuEventSynchronize(event); }
int cudaEventElapsedTime(float *ms, Event *start, Event *end) { return cuEventElapsedTime(ms, start, end); }
SUCCEEDS(cudaEventDestroy)
