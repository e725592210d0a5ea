#include "meta/server/erasure_book.h"

#include <errno.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "base/util.h"

struct known_host {
    struct host_report report; /* first, so that the tree compares names */
    uint32_t slot;
    int64_t heard_ns;
    uint64_t caught_up_round;
};

struct erasure_book {
    pthread_mutex_t lock;
    uint64_t mark;
    struct directory_erasure **erasures;
    uint64_t count, capacity;
    void *by_id, *by_name; /* trees, which own what they hold */

    uint64_t round; /* one more whenever the quiet time starts again */
    int64_t quiet_from_ns;
    uint32_t slots_ever_used;
    struct known_host *slots[MAX_REPORTS]; /* a host keeps its own, so a listing misses none */
};

static int compare_ids(const void *left, const void *right)
{
    return memcmp(left, right, sizeof((struct directory_erasure *)0)->id);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(left, right);
}

/* A caller reads the clock before it has the lock. */
static uint64_t ms_since(int64_t then_ns, int64_t now_ns)
{
    return (uint64_t)(MAX(now_ns - then_ns, 0) / MILLISECOND);
}

static void disturb(struct erasure_book *book, int64_t now_ns)
{
    book->round++;
    book->quiet_from_ns = MAX(book->quiet_from_ns, now_ns);
}

struct erasure_book *erasure_book_create(uint64_t mark, int64_t now_ns)
{
    struct erasure_book *book = calloc(1, sizeof *book);
    if (!book)
        return NULL;
    pthread_mutex_init(&book->lock, NULL);
    book->mark = mark;
    disturb(book, now_ns);
    return book;
}

void erasure_book_destroy(struct erasure_book *book)
{
    if (!book)
        return;
    tdestroy(book->by_id, free);
    tdestroy(book->by_name, free);
    free(book->erasures);
    free(book);
}

/* ---- Erasures ---- */

static struct list_state state_at(struct erasure_book *book, struct list_place place,
                                  int64_t now_ns)
{
    bool is_lost = place.count > book->count || (place.count > 0 && place.mark != book->mark);
    if (is_lost)
        disturb(book, now_ns);
    return (struct list_state){is_lost, ms_since(book->quiet_from_ns, now_ns)};
}

/* False if there is no memory. */
static bool append(struct erasure_book *book, const struct directory_erasure *erasure)
{
    if (tfind(erasure, &book->by_id, compare_ids))
        return true;
    if (book->count == book->capacity) {
        uint64_t capacity = 2 * book->capacity + 64;
        void *grown = reallocarray(book->erasures, capacity, sizeof(void *));
        if (!grown)
            return false;
        book->erasures = grown;
        book->capacity = capacity;
    }
    struct directory_erasure *copy = malloc(sizeof *copy);
    if (!copy || !tsearch(memcpy(copy, erasure, sizeof *copy), &book->by_id, compare_ids)) {
        free(copy);
        return false;
    }
    book->erasures[book->count++] = copy;
    return true;
}

uint64_t erasure_book_count(struct erasure_book *book)
{
    pthread_mutex_lock(&book->lock);
    uint64_t count = book->count;
    pthread_mutex_unlock(&book->lock);
    return count;
}

/* ---- Reports ---- */

static void forget(struct erasure_book *book, struct known_host *host)
{
    book->slots[host->slot] = NULL;
    tdelete(host, &book->by_name, compare_names);
    free(host);
}

/* Forgets a host whose time is up. */
static struct known_host *host_in(struct erasure_book *book, uint32_t slot, int64_t now_ns)
{
    if (book->slots[slot] && ms_since(book->slots[slot]->heard_ns, now_ns) > FORGET_HOST_MS)
        forget(book, book->slots[slot]);
    return book->slots[slot];
}

static int add_host(struct erasure_book *book, const struct host_report *report, int64_t now_ns,
                    struct known_host **host, struct error *error)
{
    uint32_t slot = 0;
    while (slot < MAX_REPORTS && host_in(book, slot, now_ns))
        slot++;
    if (slot == MAX_REPORTS)
        return FAIL(error, EUSERS,
                    "the directory remembers %d hosts, which is the most; remove those that are "
                    "gone with `ipcctl forget`",
                    MAX_REPORTS);
    if (!(*host = malloc(sizeof **host)))
        return FAIL_MEMORY(error);
    **host = (struct known_host){*report, slot};
    if (!tsearch(*host, &book->by_name, compare_names)) {
        free(*host);
        return FAIL_MEMORY(error);
    }
    book->slots[slot] = *host;
    book->slots_ever_used = MAX(book->slots_ever_used, slot + 1);
    return 0;
}

static int keep_report(struct erasure_book *book, const struct host_report *report, int64_t now_ns,
                       bool *was_caught_up, struct error *error)
{
    struct known_host **found = tfind(report, &book->by_name, compare_names);
    struct known_host *host = found ? *found : NULL;
    if (report->flags & HOST_IS_GONE) {
        if (host)
            forget(book, host);
        return 0;
    }
    int code = host ? 0 : add_host(book, report, now_ns, &host, error);
    if (code != 0)
        return code;
    host->report = *report;
    host->heard_ns = now_ns;
    if (report->flags & HOST_IS_CAUGHT_UP)
        host->caught_up_round = book->round;
    *was_caught_up = host->caught_up_round == book->round;
    return 0;
}

static int take_check_in(struct erasure_book *book, const struct check_in *check_in, int64_t now_ns,
                         struct list_news *news, struct error *error)
{
    if (check_in->report.flags & HOST_IS_REFILLING)
        disturb(book, now_ns);
    *news = (struct list_news){state_at(book, check_in->place, now_ns)};
    if (news->state.is_lost)
        return 0;
    for (uint32_t i = 0; i < check_in->count; i++) {
        if (!append(book, &check_in->erasures[i]))
            return FAIL_MEMORY(error);
    }
    news->place = (struct list_place){check_in->place.count, book->mark};
    while (news->count < DIRECTORY_ERASURES && news->place.count < book->count)
        news->erasures[news->count++] = *book->erasures[news->place.count++];
    news->has_more = news->place.count < book->count;
    return keep_report(book, &check_in->report, now_ns, &news->was_caught_up, error);
}

int erasure_book_check_in(struct erasure_book *book, const struct check_in *check_in,
                          int64_t now_ns, struct list_news *news, struct error *error)
{
    pthread_mutex_lock(&book->lock);
    int code = take_check_in(book, check_in, now_ns, news, error);
    pthread_mutex_unlock(&book->lock);
    return code;
}

uint32_t erasure_book_list(struct erasure_book *book, struct list_place place, int64_t now_ns,
                           struct list_state *state, uint32_t *from, struct host_report *reports,
                           uint32_t most)
{
    pthread_mutex_lock(&book->lock);
    *state = state_at(book, place, now_ns);
    uint32_t count = 0, slot = state->is_lost ? MAX_REPORTS : *from;
    for (; slot < book->slots_ever_used && count < most; slot++) {
        const struct known_host *host = host_in(book, slot, now_ns);
        if (!host)
            continue;
        reports[count] = host->report;
        reports[count++].silent_ms = ms_since(host->heard_ns, now_ns);
    }
    *from = slot < book->slots_ever_used ? slot : 0;
    pthread_mutex_unlock(&book->lock);
    return count;
}
