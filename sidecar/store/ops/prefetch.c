/*
 * A prefetch finds a hit and fetches it. It holds its blocks only while it runs, so that its reads
 * do not evict its own head, and it ends early when a lookup needs the room.
 */
#include "sidecar/store/ops/search.h"

enum phase {
    PHASE_FIND,
    PHASE_FETCH,
    PHASE_TRIM,
};

enum step store_prefetch(struct store *store, struct request *request, int *budget)
{
    if (!request->state.search && !search_begin(store, request, VERB_PREFETCH))
        return STEP_DONE;
    struct search *search = request->state.search;
    for (; request->state.phase != PHASE_TRIM; request->state.phase++) {
        enum step step =
            (request->state.phase == PHASE_FIND ? search_find : search_fetch)(search, budget);
        if (step != STEP_DONE)
            return step;
    }
    if (search_trim(search, 0, budget) != STEP_DONE)
        return STEP_AGAIN;
    search_end(search);
    return STEP_DONE;
}
