// The data of one call. In a collective every rank sends to every rank, if only an empty message, so that it completes
// nowhere until all have reached it.
#include "stand_in.h"

typedef enum { NOBODY, EVERYONE, THE_PEER, EVERYONE_IF_ROOT } Who;

// A rank has one share of data for all, or one for each. Likewise it receives into one place, or into one for each.
typedef struct { const char *function; Who sends_to, receives_from; bool sends_shares, receives_shares; } Pattern;

static const Pattern PATTERNS[] = {
    {"AllReduce", EVERYONE, EVERYONE, false, true},
    {"AllGather", EVERYONE, EVERYONE, false, true},
    {"ReduceScatter", EVERYONE, EVERYONE, true, true},
    {"AlltoAll", EVERYONE, EVERYONE, true, true},
    {"Broadcast", EVERYONE_IF_ROOT, THE_PEER, false, false},
    {"Scatter", EVERYONE_IF_ROOT, THE_PEER, true, false},
    {"Reduce", THE_PEER, EVERYONE_IF_ROOT, false, true},
    {"Gather", THE_PEER, EVERYONE_IF_ROOT, false, true},
    {"Send", THE_PEER, NOBODY, false, false},
    {"Recv", NOBODY, THE_PEER, false, false},
};

struct Transfer {
    Call call;
    const Pattern *pattern;
    int number;
    bool has_sent, has_received[MAX_RANKS];
    char *inbox;  // the output, unless that has yet to be reduced from it
};

static bool includes(Who who, const Call *call, int rank) {
    return who == EVERYONE || (who == THE_PEER && rank == call->peer) ||
           (who == EVERYONE_IF_ROOT && call->comm->rank == call->peer);
}

Transfer *new_transfer(const Call *call) {
    const Pattern *pattern = PATTERNS;
    while (strcmp(pattern->function, call->function))
        if (++pattern == PATTERNS + sizeof PATTERNS / sizeof *PATTERNS) abort();
    Comm *comm = call->comm;
    int *counter = !is_p2p(call) ? &comm->collectives : &(pattern->sends_to ? comm->sent : comm->received)[call->peer];
    char *inbox = call->reduction < 0 ? call->out : malloc(call->count * type_bytes(call->type) * comm->size);
    return NEW(Transfer, *call, pattern, (*counter)++, .inbox = inbox);
}

static int exchange(Transfer *transfer) {
    const Call *call = &transfer->call;
    const Pattern *pattern = transfer->pattern;
    Comm *comm = call->comm;
    size_t bytes = call->count * type_bytes(call->type);
    char channel = is_p2p(call) ? 'p' : 'c';
    for (int to = 0; to < comm->size && !transfer->has_sent; to++) {
        bool has_data = includes(pattern->sends_to, call, to);
        const char *share = (const char *)call->in + pattern->sends_shares * to * bytes;
        if (has_data || !is_p2p(call))
            post((Address){comm->id, channel, transfer->number, comm->rank, to}, share, has_data * bytes);
    }
    transfer->has_sent = true;
    for (int from = 0; from < comm->size; from++) {
        bool has_data = includes(pattern->receives_from, call, from);
        if (transfer->has_received[from] || (is_p2p(call) && !has_data)) continue;
        char *place = transfer->inbox + pattern->receives_shares * from * bytes;
        int status = collect((Address){comm->id, channel, transfer->number, from, comm->rank}, place, has_data * bytes);
        if (status) return status;
        transfer->has_received[from] = true;
    }
    if (call->reduction >= 0 && includes(pattern->receives_from, call, 0))
        reduce(call->out, transfer->inbox, call->count, comm->size, call->type, call->reduction);
    return OK;
}

int advance(Transfer *transfer) {
    int status = exchange(transfer);
    if (status == NOT_READY) return status;
    if (transfer->call.reduction >= 0) free(transfer->inbox);
    free(transfer);
    return status;
}
