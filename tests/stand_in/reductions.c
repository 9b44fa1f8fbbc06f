// NCCL's types, and its reductions of all but the floats of 8 bits and float16.
#include "stand_in.h"

enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2 };
enum { SUM, PRODUCT, MAX, MIN, AVERAGE, FIRST_PREMUL_SUM, MAX_PREMUL_SUMS = 256 };

// It holds every integer of 64 bits exactly.
typedef long double Number;
typedef union { float value; uint32_t bits; } Float;

static Number factors[MAX_PREMUL_SUMS];
static atomic_uint premul_sums;

#define PLAIN_TYPES(X) \
    X(INT8, int8_t) X(UINT8, uint8_t) X(INT32, int32_t) X(UINT32, uint32_t) X(INT64, int64_t) X(UINT64, uint64_t) \
    X(FLOAT32, float) X(FLOAT64, double)
#define LOAD(code, type) case code: return ((const type *)array)[index];
#define STORE(code, type) case code: ((type *)array)[index] = value; break;

size_t type_bytes(int type) { return (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type]; }
bool can_reduce(int type) { return type != FLOAT16 && type < FLOAT8_E4M3; }

static Number load(const void *array, size_t index, int type) {
    switch (type) {
        PLAIN_TYPES(LOAD)
        case BFLOAT16: return (Float){.bits = (uint32_t)((const uint16_t *)array)[index] << 16}.value;
        default: return 0;
    }
}

static void store(void *array, size_t index, int type, Number value) {
    switch (type) {
        PLAIN_TYPES(STORE)
        case BFLOAT16: ((uint16_t *)array)[index] = (Float){.value = value}.bits >> 16;
    }
}

void reduce(void *out, const void *parts, size_t count, int ranks, int type, int reduction) {
    for (size_t index = 0; index < count; index++) {
        Number result = load(parts, index, type);
        for (int rank = 1; rank < ranks; rank++) {
            Number next = load(parts, rank * count + index, type);
            if (reduction == PRODUCT) result *= next;
            else if (reduction == MAX) result = next > result ? next : result;
            else if (reduction == MIN) result = next < result ? next : result;
            else result += next;
        }
        if (reduction == AVERAGE) result /= ranks;
        if (reduction >= FIRST_PREMUL_SUM) result *= factors[reduction - FIRST_PREMUL_SUM];
        store(out, index, type, result);
    }
}

// All ranks are taken to have the same factor.
int ncclRedOpCreatePreMulSum(int *reduction, const void *scalar, int type) {
    unsigned slot = premul_sums++ % MAX_PREMUL_SUMS;
    factors[slot] = load(scalar, 0, type);
    *reduction = FIRST_PREMUL_SUM + slot;
    return OK;
}

SUCCEEDS(ncclRedOpDestroy)
