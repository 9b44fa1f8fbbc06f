// stand_in.c, but with memory, the kernels of --verify, and float32 sums and messages that really arrive. The calling
// thread does all the work at once. A message is a file in the folder STAND_IN_MAIL, and its receiver waits for it.

#define cuLaunchKernel launch_compute
#define cuMemAlloc_v2 unused_alloc
#define cuModuleGetFunction unused_get_function
#define ncclAllReduce unused_all_reduce
#define ncclCommInitRank unused_init_rank
#define ncclGroupEnd unused_group_end
#define ncclGroupStart unused_group_start
#define ncclRecv unused_recv
#define ncclSend unused_send
#include "stand_in.c"
#undef cuLaunchKernel
#undef cuMemAlloc_v2
#undef cuModuleGetFunction
#undef ncclAllReduce
#undef ncclCommInitRank
#undef ncclGroupEnd
#undef ncclGroupStart
#undef ncclRecv
#undef ncclSend

#include <sys/mman.h>

enum { MAX_RANKS = 8, PAGE = 4096, FLOAT32 = 7, SUM = 0 };
static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct { Comm base; UniqueId id; int ranks, sent[MAX_RANKS], received[MAX_RANKS]; } Mailbox;
typedef struct { void* to; size_t bytes; int peer; Mailbox* box; } Receipt;

// Receives wait for the end of their group, so that all its sends come first.
static _Thread_local Receipt receipts[4 * MAX_RANKS];
static _Thread_local int waiting, groups;

// A buffer ends at a page that may not be touched.
int cuMemAlloc_v2(char** address, size_t bytes) {
    size_t room = (bytes + PAGE - 1) / PAGE * PAGE;
    char* start = mmap(NULL, room + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *address = start + room - (bytes + 7) / 8 * 8;
    return mprotect(start + room, PAGE, PROT_NONE);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes) {
    memcpy(to, from, bytes);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes) { return cuMemcpyHtoDAsync_v2(to, from, bytes); }

int cuModuleGetFunction(char** kernel, void* module, const char* name) {
    *kernel = strdup(name);
    return OK;
}

// The arguments are those in verify.ptx.
int cuLaunchKernel(char* kernel, int gx, int gy, int gz, int x, int y, int z, int shared, Stream* stream, uint64_t** args) {
    if (!strcmp(kernel, "compute")) return launch_compute(kernel, gx, gy, gz, x, y, z, shared, stream, args);
    bool fills = !strcmp(kernel, "fill");
    uint64_t count = *args[1], size = *args[2], phase = *args[4], period = *args[5];
    for (uint64_t index = 0; index < count; index++) {
        char *found = (char*)*args[0] + index * size, *wanted = (char*)*args[3] + (index + phase) % period * size;
        if (fills) {
            memcpy(found, wanted, size);
        } else if (memcmp(found, wanted, size)) {
            uint64_t *verdict = (uint64_t*)*args[7], label = *args[8] + index * size;
            if (label < *verdict) *verdict = label;
        }
    }
    return OK;
}

int ncclCommInitRank(Mailbox** box, int ranks, UniqueId id, int rank) {
    *box = calloc(1, sizeof(Mailbox));
    **box = (Mailbox){.base.rank = rank, .id = id, .ranks = ranks};
    return ranks <= MAX_RANKS ? OK : INVALID_USAGE;
}

static void name_message(char* path, Mailbox* box, int from, int to, int number) {
    snprintf(path, PAGE, "%s/%s-%d-%d-%d", getenv("STAND_IN_MAIL"), box->id.bytes, from, to, number);
}

int ncclSend(const void* from, size_t count, int type, int peer, Mailbox* box) {
    char draft[PAGE], path[PAGE];
    name_message(draft, box, box->base.rank, peer, -1);
    name_message(path, box, box->base.rank, peer, box->sent[peer]++);
    FILE* file = fopen(draft, "w");
    fwrite(from, TYPE_BYTES[type], count, file);
    return fclose(file) || rename(draft, path) ? INVALID_USAGE : OK;
}

static int receive(Receipt it) {
    char path[PAGE];
    name_message(path, it.box, it.peer, it.box->base.rank, it.box->received[it.peer]++);
    FILE* file;
    while (!(file = fopen(path, "r"))) usleep(100);
    bool fits = fread(it.to, 1, it.bytes, file) == it.bytes && fgetc(file) == EOF;
    return fclose(file) || unlink(path) || !fits ? INVALID_USAGE : OK;
}

int ncclRecv(void* to, size_t count, int type, int peer, Mailbox* box) {
    Receipt receipt = {to, count * TYPE_BYTES[type], peer, box};
    if (!groups) return receive(receipt);
    receipts[waiting++] = receipt;
    return OK;
}

int ncclGroupStart(void) {
    groups++;
    return OK;
}

int ncclGroupEnd(void) {
    int error = OK;
    for (int at = 0; at < waiting; at++) error |= receive(receipts[at]);
    groups = waiting = 0;
    return error;
}

int ncclAllReduce(const float* in, float* out, size_t count, int type, int op, Mailbox* box) {
    if (type != FLOAT32 || op != SUM) return INVALID_USAGE;
    int error = OK;
    float* theirs = calloc(count, sizeof(float));
    for (int peer = 0; peer < box->ranks; peer++) error |= ncclSend(in, count, type, peer, box);
    memset(out, 0, count * sizeof(float));
    for (int peer = 0; peer < box->ranks; peer++) {
        error |= receive((Receipt){theirs, count * sizeof(float), peer, box});
        for (size_t at = 0; at < count; at++) out[at] += theirs[at];
    }
    free(theirs);
    return error;
}
