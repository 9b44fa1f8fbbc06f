#include "stand_in.h"
int profiler_comm_created(Comm *comm) { return OK; }
void profiler_comm_destroyed(Comm *comm) {}
void profiler_group_started(void) {}
void profiler_called(const Call *call) {}
void profiler_group_ended(Batch *batch) { launch_batch(batch); }
void profiler_graph_launched(void) {}
