// The kernel of `record --data`, for the hash and the largest key of a contiguous tensor. It takes all values for finite.
#include "stand_in.h"

// The start of `Arguments`, in replayer/kernels/src/device.rs.
typedef struct {
    unsigned char *address;
    uint64_t begin, end, unit, width, signs, is_twos_complement, last_finite, infinity, has_unsigned_zero, carry, slot;
    uint64_t (*ring)[8];
} Arguments;

enum { SLOTS = 1 << 17, RING = 1 << 16 };
static const uint64_t PRIME = 0x9e3779b97f4c807, SEAL = 0x9e3779b97f4a7c15;
static atomic_uint runs[SLOTS];
static atomic_ulong reports;

static bool run(void *work, Stream *stream) {
    Arguments *it = work;
    uint64_t hash = 0, largest = 0, sign = it->signs & ~0UL >> (64 - it->width), sum = 0, number = reports++;
    for (uint64_t at = it->end; at-- > 0;) hash = ((__uint128_t)hash * 256 + (at < it->begin ? 0 : it->address[at])) % PRIME;
    for (uint64_t at = it->begin, key = 0; at < it->end; at += it->unit, key = 0) {
        memcpy(&key, it->address + at, it->unit);
        if (key & sign) key = it->is_twos_complement ? 2 * sign - key : key - sign;
        if (key > largest) largest = key;
    }
    uint64_t report[8] = {0, it->slot | (uint64_t)runs[it->slot]++ << 32, hash, 0, largest};
    for (int word = 1; word < 8; word++) sum = (sum + report[word]) * SEAL;
    report[0] = sum + number + 1;
    memcpy(it->ring[number % RING], report, sizeof report);
    return true;
}

void launch_fingerprint(Stream *stream, const void *arguments) {
    if (capture_op(stream) && !is_capturing(stream))
        enqueue(stream, run, memcpy(malloc(sizeof(Arguments)), arguments, sizeof(Arguments)));
}

int cuMemHostAlloc(void **address, size_t bytes) { return *address = malloc(bytes), OK; }
