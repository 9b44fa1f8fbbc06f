// The runtime's graphs, as far as torch uses them. A launch runs the NCCL calls of its capture in turn, and no other work.
#include "stand_in.h"

typedef struct { Graph *drivers; int count; Batch *batches; } RuntimeGraph;

static RuntimeGraph *open_graph;

static Batch copy_of(const Batch *batch) {
    size_t bytes = batch->count * sizeof(Call);
    return (Batch){batch->count, memcpy(malloc(bytes), batch->calls, bytes)};
}

void keep_in_graph(const Batch *batch) {
    if (!open_graph || !batch->calls->is_captured) return;
    open_graph->batches = realloc(open_graph->batches, (open_graph->count + 1) * sizeof(Batch));
    open_graph->batches[open_graph->count++] = copy_of(batch);
}

int cudaStreamBeginCapture(Stream *stream) {
    open_graph = NEW(RuntimeGraph, NULL);
    return cuStreamBeginCapture_v2(stream);
}

int cudaStreamEndCapture(Stream *stream, RuntimeGraph **graph) {
    *graph = open_graph;
    open_graph = NULL;
    return cuStreamEndCapture(stream, &(*graph)->drivers);
}

// torch only counts them, to warn of an empty graph.
int cudaGraphGetNodes(RuntimeGraph *graph, void **nodes, size_t *count) { return *count = 1, OK; }

int cudaGraphInstantiateWithFlags(RuntimeGraph **executable, RuntimeGraph *graph) {
    *executable = graph;
    return cuGraphInstantiateWithFlags(&graph->drivers, graph->drivers);
}

int cudaGraphInstantiate(RuntimeGraph **executable, RuntimeGraph *graph) {
    return cudaGraphInstantiateWithFlags(executable, graph);
}

int cudaGraphLaunch(RuntimeGraph *graph, Stream *stream) {
    for (Batch *kept = graph->batches; kept < graph->batches + graph->count; kept++) {
        Batch batch = copy_of(kept);
        for (Call *call = batch.calls; call < batch.calls + batch.count; call++)
            call->stream = stream, call->is_captured = false;
        launch_batch(NEW(Batch, batch.count, batch.calls));
    }
    return cuGraphLaunch(graph->drivers);
}

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)
