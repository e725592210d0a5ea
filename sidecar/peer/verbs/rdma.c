/* The RDMA transport: the owner names places in its pool, and the requester reads them. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/fd.h"
#include "sidecar/peer/verbs/agreement.h"

#define FRAME_MAX_PLACES 1024

/* Pages that lie together in one region of the owner's, with that region's key on each pair. */
struct place {
    uint64_t address;
    uint32_t pages;
    uint32_t keys[MAX_PAIRS];
};

static size_t place_bytes(const struct link *link)
{
    return offsetof(struct place, keys) + link->pair_count * sizeof(uint32_t);
}

/* The pages from the cursor to the end of its extent or of its region. Some must be left. */
static struct extent next_run(const struct nics *nics, struct cursor *cursor)
{
    for (; cursor->pages_done == cursor->extent->count; cursor->extent++)
        cursor->pages_done = 0;
    uint32_t page = cursor->extent->page + cursor->pages_done;
    return (struct extent){
        page, MIN(cursor->extent->count - cursor->pages_done, region_pages_from(nics, page))};
}

static void step(struct cursor *cursor, uint32_t pages)
{
    cursor->pages_done += pages;
    cursor->pages_left -= pages;
}

static uint64_t address_of(const struct link *link, uint32_t page)
{
    return (uintptr_t)(link->pool->pages + page * PAGE_BYTES);
}

/* Before a frame is begun, so that a failure leaves none half written. */
static int register_extents(struct link *link, struct cursor cursor, struct error *error)
{
    while (cursor.pages_left > 0) {
        struct extent run = next_run(link->nics, &cursor);
        for (uint32_t i = 0; i < link->pair_count; i++) {
            if (!region_of_page(link->nics, link->pairs[i]->card, run.page, error))
                return -ENOMEM;
        }
        step(&cursor, run.count);
    }
    return 0;
}

static void write_place(const struct link *link, struct writer *out, struct cursor *cursor)
{
    struct extent run = next_run(link->nics, cursor);
    struct place place = {address_of(link, run.page), run.count};
    for (uint32_t i = 0; i < link->pair_count; i++)
        place.keys[i] = link->pairs[i]->card->regions[run.page / link->nics->region_pages]->rkey;
    write_bytes(out, &place, place_bytes(link));
    step(cursor, run.count);
}

static int begin_send(struct link *link, const struct extent *extents, uint32_t extent_count,
                      struct error *error)
{
    struct cursor cursor = {extents, 0, extents_pages(extents, extent_count)};
    int code = register_extents(link, cursor, error);
    if (code != 0)
        return code;
    do {
        struct writer *out = wire_begin(link->wire, FRAME_PLACES);
        write_u64(out, cursor.pages_left);
        for (int i = 0; i < FRAME_MAX_PLACES && cursor.pages_left > 0; i++)
            write_place(link, out, &cursor);
        wire_end(link->wire);
    } while (cursor.pages_left > 0);
    return 0;
}

static int send_more(struct link *link, struct error *error)
{
    return wire_flush(link->wire, 0, error);
}

static uint32_t pair_for_page(const struct link *link, uint32_t page)
{
    const struct pool *pool = link->pool;
    struct pair_load loads[MAX_PAIRS];
    for (uint32_t i = 0; i < link->pair_count; i++)
        loads[i] = (struct pair_load){link->pairs[i]->card->node, link->pairs[i]->waiting_bytes};
    /* A pool of one zone was not placed, so its pages may lie on any node. */
    int node = pool->zone_count > 1 ? pool->nodes[page / SLAB_PAGES % pool->zone_count] : -1;
    return choose_pair(loads, link->pair_count, node);
}

static int queue_reads(struct link *link, struct pull *pull, struct cursor *cursor,
                       const struct place *place, struct error *error)
{
    int code = 0;
    for (uint32_t done = 0; code == 0 && done < place->pages;) {
        struct extent run = next_run(link->nics, cursor);
        uint32_t index = pair_for_page(link, run.page);
        struct pair *pair = link->pairs[index];
        const struct ibv_mr *region = region_of_page(link->nics, pair->card, run.page, error);
        if (!region)
            return -ENOMEM;
        uint32_t most = MIN(pair->ours.read_pages, pair->theirs.read_pages);
        uint32_t pages = MIN(MIN(run.count, most), place->pages - done);
        struct read read = {
            .pull = pull,
            .target = address_of(link, run.page),
            .target_key = region->lkey,
            .source = place->address + done * PAGE_BYTES,
            .source_key = place->keys[index],
            .bytes = pages * (uint32_t)PAGE_BYTES,
        };
        code = pair_queue(pair, &read, error);
        step(cursor, pages);
        done += pages;
    }
    return code;
}

/* A wrong address or key is for the owner's card to refuse: only our pages are at stake here. */
static int take_places(struct link *link, struct pull *pull, struct cursor *cursor,
                       struct reader *body, struct error *error)
{
    uint64_t sent = read_u64(body);
    if (body->failed || body->left % place_bytes(link) != 0 || (body->left == 0 && sent > 0))
        return FAIL(error, EPROTO, "it sent a list of places that is cut short");
    int code = link_check_pages(sent, cursor->pages_left, error);
    while (code == 0 && body->left > 0) {
        struct place place;
        read_bytes(body, &place, place_bytes(link));
        if (place.pages == 0 || place.pages > cursor->pages_left)
            return FAIL(error, EPROTO, "it named a place of %u pages where %" PRIu64 " were left",
                        place.pages, cursor->pages_left);
        code = queue_reads(link, pull, cursor, &place, error);
    }
    return code;
}

/* Reads that end between two frames of places must not make the pull seem whole. */
static int pull_more(struct link *link, struct error *error)
{
    struct pull *pull = link->pull;
    struct reader body;
    uint32_t max_bytes = (uint32_t)(sizeof(uint64_t) + FRAME_MAX_PLACES * place_bytes(link));
    int code = wire_expect(link->wire, FRAME_PLACES, &body, max_bytes, 0, error);
    if (code != 0)
        return code;
    pull->reads_left += !link->has_count;
    link->has_count = true;
    if ((code = take_places(link, pull, &link->cursor, &body, error)) != 0)
        return code;
    if (link->cursor.pages_left > 0)
        return -EAGAIN;
    link->has_count = false;
    pull->arrived = --pull->reads_left == 0;
    for (uint32_t i = 0; code == 0 && i < link->pair_count; i++)
        code = pair_post(link->pairs[i], error);
    return code;
}

static int advance(struct link *link, struct error *error)
{
    struct epoll_event events[MAX_PAIRS];
    int count = link->fd < 0 ? 0 : epoll_wait(link->fd, events, MAX_PAIRS, 0);
    int ended = 0;
    for (int i = 0; i < count; i++) {
        int more = pair_advance(events[i].data.ptr, error);
        if (more < 0)
            return more;
        ended += more;
    }
    return ended;
}

static void close_pairs(struct link *link)
{
    agreement_end(link);
    fd_close(&link->fd);
    while (link->pair_count > 0)
        pair_close(link->pairs[--link->pair_count]);
    free(link->pairs);
    link->pairs = NULL;
}

const struct transport rdma_transport = {"rdma",    begin_send, send_more,
                                         pull_more, advance,    close_pairs};
