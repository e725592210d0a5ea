/* Checks what goes to a back end and what comes back from it. */
#include <errno.h>
#include <stdlib.h>

#include "base/text.h"
#include "meta/back_end.h"
#include "meta/choices.h"
#include "meta/planner.h"

bool owner_is_valid(const char *text)
{
    struct address_parts parts;
    struct error ignored;
    return strnlen(text, ADDRESS_BYTES) < ADDRESS_BYTES &&
           address_split(text, &parts, &ignored) == 0 && *parts.host && parts.port != 0 &&
           strcmp(address_join(&parts).text, text) == 0;
}

/* A server's words end up in errors. */
static int tidy(int code, struct error *error)
{
    if (code != 0)
        text_make_printable(error->text);
    return code;
}

int directory_connect(struct directory **directory, const struct directory_location *location,
                      int64_t deadline_ns, struct error *error)
{
    *directory = NULL;
    int code = location->back_end->connect(directory, location, deadline_ns, error);
    if (code != 0) {
        directory_close(*directory);
        *directory = NULL;
    }
    return tidy(code, error);
}

void directory_close(struct directory *directory)
{
    if (directory)
        directory->location->back_end->close(directory);
}

static int check_epoch(const struct address *owner, int64_t lifetime_ns, struct error *error)
{
    if (!owner_is_valid(owner->text))
        return FAIL(error, EINVAL, "'%.272s' is not a HOST:PORT that peers could dial",
                    owner->text);
    return lifetime_ns > 0 ? 0 : FAIL(error, EINVAL, "an epoch needs a lifetime above 0");
}

int directory_begin_epoch(struct directory *directory, const struct address *owner,
                          int64_t lifetime_ns, int64_t deadline_ns, struct error *error)
{
    int code = check_epoch(owner, lifetime_ns, error);
    if (code != 0)
        return code;
    code = directory->location->back_end->begin_epoch(directory, owner, lifetime_ns, deadline_ns,
                                                      error);
    directory->has_epoch = code == 0;
    return tidy(code, error);
}

int directory_claim_epoch(struct directory *directory, const struct address *owner,
                          int64_t lifetime_ns, const struct claim *claim, struct claim *holder,
                          int64_t deadline_ns, struct error *error)
{
    int code = check_epoch(owner, lifetime_ns, error);
    if (code != 0)
        return code;
    *holder = (struct claim){0};
    code = directory->location->back_end->claim_epoch(directory, owner, lifetime_ns, claim, holder,
                                                      deadline_ns, error);
    directory->has_epoch = code == 0;
    if (code == -EADDRINUSE)
        error_set(error, "another host already advertises %s: %.*s", owner->text,
                  (int)sizeof holder->host, holder->host);
    return tidy(code, error);
}

static int need_epoch(const struct directory *directory, struct error *error)
{
    return directory->has_epoch ? 0 : FAIL(error, EINVAL, "this connection has no epoch");
}

int directory_heartbeat(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    int code = need_epoch(directory, error);
    if (code == 0)
        code = directory->location->back_end->heartbeat(directory, deadline_ns, error);
    return tidy(code, error);
}

int directory_end_epoch(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    int code = need_epoch(directory, error);
    if (code == 0)
        code = directory->location->back_end->end_epoch(directory, deadline_ns, error);
    directory->has_epoch = false;
    return tidy(code, error);
}

int directory_publish(struct directory *directory, struct directory_update *updates, uint32_t count,
                      int64_t deadline_ns, struct error *error)
{
    if (count > DIRECTORY_UPDATES)
        return FAIL(error, E2BIG, "%u updates are more than the %d of one call", count,
                    DIRECTORY_UPDATES);
    for (uint32_t i = 0; i < count; i++) {
        if (updates[i].tiers > ANY_TIER)
            return FAIL(error, EINVAL, "update %u has the unknown tiers %u", i, updates[i].tiers);
        updates[i].reclaimable = false;
    }
    int code = need_epoch(directory, error);
    if (code == 0)
        code =
            directory->location->back_end->publish(directory, updates, count, deadline_ns, error);
    return tidy(code, error);
}

static bool owners_are_sound(const struct plan_question *question, const struct plan *plan)
{
    for (uint32_t i = 0; i < plan->owner_count; i++) {
        const char *owner = plan->owners[i].text;
        if (!owner_is_valid(owner) || plan_excludes(question, owner))
            return false;
    }
    return true;
}

/* Without gaps, keys outside the legs must be the requester's own. */
static bool may_pass_over(const struct plan_question *question, uint32_t first, uint32_t end)
{
    return question->with_gaps || first == end || !memchr(question->held + first, 0, end - first);
}

static bool legs_are_sound(const struct plan_question *question, const struct plan *plan)
{
    uint32_t end = 0;
    for (uint32_t i = 0; i < plan->leg_count; i++) {
        const struct plan_leg *leg = &plan->legs[i];
        if (leg->first < end || leg->count == 0 ||
            (uint32_t)leg->first + leg->count > plan->key_count ||
            leg->owner >= plan->owner_count || (leg->tier != IN_RAM && leg->tier != ON_SSD) ||
            !(leg->tier & question->tiers) || !may_pass_over(question, end, leg->first))
            return false;
        end = (uint32_t)leg->first + leg->count;
    }
    return may_pass_over(question, end, plan->key_count);
}

int directory_check_plan(const struct plan_question *question, const struct plan *plan,
                         struct error *error)
{
    if (plan->key_count > question->key_count ||
        (question->with_gaps && plan->key_count < question->key_count) ||
        !owners_are_sound(question, plan) || !legs_are_sound(question, plan) ||
        !choices_are_sound(question, plan))
        return FAIL(error, EPROTO, "it sent a plan that does not fit the question");
    return 0;
}

static void empty_plan(struct plan *plan)
{
    plan->key_count = plan->owner_count = plan->leg_count = 0;
    plan->spare_count = plan->choice_count = 0;
}

int directory_plan(struct directory *directory, const struct plan_question *question,
                   struct plan *plan, int64_t deadline_ns, struct error *error)
{
    empty_plan(plan);
    if (question->key_count > PLAN_KEYS || question->excluded_count > PLAN_EXCLUDED ||
        question->tiers > ANY_TIER)
        return FAIL(error, EINVAL, "a question has at most %d keys, %d excluded owners and 2 tiers",
                    PLAN_KEYS, PLAN_EXCLUDED);
    int code = directory->location->back_end->plan(directory, question, plan, deadline_ns, error);
    if (code != 0 || (code = directory_check_plan(question, plan, error)) != 0)
        empty_plan(plan);
    return tidy(code, error);
}

int directory_ping(struct directory *directory, int64_t deadline_ns, struct error *error)
{
    return tidy(directory->location->back_end->ping(directory, deadline_ns, error), error);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(left, right);
}

/* Each row begins with its name. Returns how many are left, with each name once. */
static uint32_t sort_rows(struct writer *rows, size_t row_bytes)
{
    size_t kept = 0;
    if (rows->bytes > 0)
        qsort(rows->data, rows->bytes / row_bytes, row_bytes, compare_names);
    for (size_t at = 0; at < rows->bytes; at += row_bytes) {
        if (kept > 0 && strcmp(rows->data + kept - row_bytes, rows->data + at) == 0)
            continue;
        memmove(rows->data + kept, rows->data + at, row_bytes);
        kept += row_bytes;
    }
    return (uint32_t)(kept / row_bytes);
}

/* Frees the rows of a listing that failed. */
static int end_listing(int code, struct writer *rows, struct error *error)
{
    if (code == 0 && rows->failed)
        code = FAIL_MEMORY(error);
    if (code != 0) {
        free(rows->data);
        *rows = (struct writer){0};
    }
    return tidy(code, error);
}

int directory_list_hosts(struct directory *directory, struct directory_host **hosts,
                         uint32_t *count, int64_t deadline_ns, struct error *error)
{
    struct writer rows = {0};
    int code = directory->location->back_end->list_hosts(directory, &rows, deadline_ns, error);
    code = end_listing(code, &rows, error);
    *count = sort_rows(&rows, sizeof **hosts);
    *hosts = (struct directory_host *)rows.data;
    return code;
}

int directory_check_in(struct directory *directory, const struct check_in *check_in,
                       struct list_news *news, int64_t deadline_ns, struct error *error)
{
    if (check_in->count > DIRECTORY_ERASURES || !*check_in->report.name.text)
        return FAIL(error, EINVAL, "a check-in has a name and at most %d erasures",
                    DIRECTORY_ERASURES);
    int code =
        directory->location->back_end->check_in(directory, check_in, news, deadline_ns, error);
    /* Either would have the caller ask again without end. */
    if (code == 0 &&
        (news->state.is_lost ? check_in->place.count == 0
                             : news->count == 0 && (news->has_more || check_in->count)))
        code = FAIL(error, EPROTO, "it sent erasures that do not fit the question");
    return tidy(code, error);
}

int directory_list_reports(struct directory *directory, struct list_place place,
                           struct list_state *state, struct host_report **reports, uint32_t *count,
                           int64_t deadline_ns, struct error *error)
{
    struct writer rows = {0};
    *state = (struct list_state){.quiet_ms = UINT64_MAX};
    int code = directory->location->back_end->list_reports(directory, place, state, &rows,
                                                           deadline_ns, error);
    code = end_listing(code, &rows, error);
    *count = sort_rows(&rows, sizeof **reports);
    *reports = (struct host_report *)rows.data;
    return code;
}
