// A job of four ranks with no Python in it: program [RANK_THAT_SKIPS]. It declares what it uses, so that it builds
// without CUDA's or NCCL's headers.
#include <cstdio>
#include <cstdlib>
#include <string>

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

struct Id { char bytes[128]; };
using Handle = void *;

extern "C" {
int cuInit(unsigned);
int cuDeviceGetCount(int *);
int cuDevicePrimaryCtxRetain(Handle *, int);
int cuCtxSetCurrent(Handle);
int cuMemAlloc_v2(void **, size_t);
int cuStreamCreate(Handle *, unsigned);
int cuStreamSynchronize(Handle);
int ncclGetUniqueId(Id *);
int ncclCommInitRank(Handle *, int, Id, int);
int ncclCommDestroy(Handle);
int ncclGroupStart();
int ncclGroupEnd();
int ncclAllReduce(void *, void *, size_t, int, int, Handle, Handle);
int ncclAllGather(void *, void *, size_t, int, Handle, Handle);
int ncclBroadcast(void *, void *, size_t, int, int, Handle, Handle);
int ncclSend(void *, size_t, int, int, Handle, Handle);
int ncclRecv(void *, size_t, int, int, Handle, Handle);
}

#define OK(call) if (int error = (call)) std::fprintf(stderr, "%s gave %d\n", #call, error), std::exit(1)

constexpr int RANKS = 4, STEPS = 3, UINT8 = 1, FLOAT32 = 7, BFLOAT16 = 9, SUM = 0;

struct Invitation { Id id; volatile bool is_ready; };

static Handle join(Invitation &invitation, int size, int rank) {
    if (rank == 0) {
        OK(ncclGetUniqueId(&invitation.id));
        __sync_synchronize();
        invitation.is_ready = true;
    }
    while (!invitation.is_ready) usleep(1000);
    Handle comm;
    OK(ncclCommInitRank(&comm, size, invitation.id, rank));
    return comm;
}

static void run(int rank, int skipper, Invitation *invitations) {
    int gpus;
    Handle context, stream;
    void *in, *out;
    OK(cuInit(0));
    OK(cuDeviceGetCount(&gpus));
    if (gpus < RANKS) setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1), setenv("NCCL_IB_DISABLE", "1", 1);
    OK(cuDevicePrimaryCtxRetain(&context, rank % gpus));
    OK(cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, 1));
    OK(cuMemAlloc_v2(&in, 1 << 16));
    OK(cuMemAlloc_v2(&out, 1 << 16));
    // The pairs are [2, 0] and [3, 1], and come first, so that only the merge can tell what the world is.
    Handle pair = join(invitations[rank % 2], 2, 1 - rank / 2), all = join(invitations[2], RANKS, rank);
    for (int step = 0; step < STEPS; step++) {
        OK(ncclBroadcast(in, out, 64, BFLOAT16, 0, pair, stream));
        OK(ncclAllGather(in, out, 100, UINT8, all, stream));
        OK(ncclGroupStart());
        OK(ncclSend(in, 32, FLOAT32, (rank + 1) % RANKS, all, stream));
        OK(ncclRecv(out, 32, FLOAT32, (rank + RANKS - 1) % RANKS, all, stream));
        OK(ncclGroupEnd());
        if (rank != skipper || step < STEPS - 1) OK(ncclAllReduce(in, out, 1024, FLOAT32, SUM, all, stream));
        OK(cuStreamSynchronize(stream));
    }
    OK(ncclCommDestroy(all));
    OK(ncclCommDestroy(pair));
}

int main(int count, char **arguments) {
    void *shared = mmap(nullptr, 3 * sizeof(Invitation), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int rank = 0; rank < RANKS; rank++) {
        if (fork() == 0) return run(rank, count > 1 ? std::atoi(arguments[1]) : -1, (Invitation *)shared), 0;
    }
    int status, failures = 0;
    while (wait(&status) > 0) failures += status != 0;
    return failures;
}
