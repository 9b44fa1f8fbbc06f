// One rank of a bare loop of ncclAllReduce: the floor for benchmarks/all_reduce.py, which builds and starts it.
// Usage: bare_all_reduce RANK RANKS ID_FILE OPS BYTES...    Prints "BYTES US_AN_OP HOST_US_AN_OP" for each size.

#include <cuda_runtime.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define CHECK(call)                               \
    if ((call) != 0) {                            \
        fprintf(stderr, "failed: %s\n", #call);   \
        exit(1);                                  \
    }

// As in all_reduce.py.
constexpr int WARM_UP = 2, WINDOW = 8;

static double now_us() {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static ncclUniqueId share_id(int rank, const std::string& path) {
    ncclUniqueId id;
    if (rank == 0) {
        CHECK(ncclGetUniqueId(&id));
        FILE* file = fopen((path + ".new").c_str(), "wb");
        CHECK(!file || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file));
        CHECK(rename((path + ".new").c_str(), path.c_str()));
        return id;
    }
    while (access(path.c_str(), R_OK) != 0) usleep(1000);
    FILE* file = fopen(path.c_str(), "rb");
    CHECK(!file || fread(&id, sizeof id, 1, file) != 1 || fclose(file));
    return id;
}

int main(int argc, char** argv) {
    const int rank = atoi(argv[1]), ranks = atoi(argv[2]), ops = atoi(argv[4]);
    int gpus;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(rank % gpus));
    const size_t largest = atol(argv[argc - 1]);
    void* buffer;
    cudaStream_t stream;
    ncclComm_t comm;
    CHECK(cudaMalloc(&buffer, largest));
    CHECK(cudaMemset(buffer, 0, largest));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(ncclCommInitRank(&comm, ranks, share_id(rank, argv[3]), rank));

    std::vector<double> starts(ops), gaps(ops - WINDOW);
    for (int arg = 5; arg < argc; arg++) {
        const size_t count = atol(argv[arg]) / sizeof(float);
        for (int timed = 0; timed < 2; timed++) {
            for (int op = 0; op < (timed ? ops : WARM_UP); op++) {
                starts[op] = now_us();
                CHECK(ncclAllReduce(buffer, buffer, count, ncclFloat, ncclSum, comm, stream));
            }
            CHECK(cudaStreamSynchronize(stream));
        }
        const double total = now_us() - starts[0];
        for (int op = WINDOW; op < ops; op++) gaps[op - WINDOW] = (starts[op] - starts[op - WINDOW]) / WINDOW;
        std::sort(gaps.begin(), gaps.end());
        printf("%s %f %f\n", argv[arg], total / ops, gaps[gaps.size() / 2]);
    }
    CHECK(ncclCommDestroy(comm));
}
