/*
 * Looks names up on at most four threads of its own, so that no caller waits past its deadline.
 * They run only while there is work. Any thread may call it, and no call blocks.
 *
 * A followed name is one whose connections must all lead to the same server. Its last answer is
 * kept, and the first address that takes a connection becomes the only one that is dialled. The
 * name moves when two answers in a row lack that address, or when it fails and another one works.
 */
#pragma once

#include <sys/queue.h>

#include "base/net/endpoint.h"

/* The caller's, from resolver_ask() until resolver_cancel(). */
struct name_request {
    int code; /* -EINPROGRESS while it waits */
    struct error error;
    struct endpoints endpoints;
    bool only_first; /* of them is to be dialled */

    int event_fd;
    LIST_ENTRY(name_request) link;
};

/* `parts` has a name. The eventfd is rung if the answer comes after the call has returned. */
void resolver_ask(struct name_request *request, const struct address_parts *parts, int event_fd);

/* Once it is true, the request's fields may be read. */
bool resolver_has_answered(const struct name_request *request);

/* Does nothing to a request that has its answer, or is zeroed. */
void resolver_cancel(struct name_request *request);

/* False if the name is followed, and is at another address by now. */
bool resolver_note_connected(const struct address_parts *parts, const union endpoint *endpoint);
void resolver_note_failure(const struct address_parts *parts);

/* ---- Followed names. An address in numbers is ignored. ---- */

/* False without memory. */
bool resolver_follow(const char *address);

/* Ends the waits for that name, now and from now on. What is known of it stays. */
void resolver_abandon(const char *address);
void resolver_unfollow(const char *address);

/* Looks it up again in the background. */
void resolver_refresh(const char *address);

/* How often any followed name has moved. Connections from before a move are to be closed. */
uint64_t resolver_moves(void);
