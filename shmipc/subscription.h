/*
 * A subscription on the wire, and its reader's end. It has a connection of its own, which opens
 * with a command. The reader then sends MESSAGE_MORE, and the sidecar answers each with one
 * MESSAGE_EVENTS as soon as it has any. So nothing is sent that the reader has not asked for.
 * One thread at a time uses a reader.
 */
#pragma once

#include "base/block_name.h"
#include "base/bytes.h"
#include "shmipc/message.h"

/* The argument of either is one of the two prefixes, and then the instance or the namespace. */
#define SUBSCRIBE_TO_INSTANCE "subscribe"
#define SUBSCRIBE_TO_NAMESPACE "follow"
#define WITH_ANNEXES "annexes:"
#define WITHOUT_ANNEXES "names:"

/* A message ends with the event that passes this. It fits a socket's buffer, so no send waits. */
#define EVENTS_MESSAGE_BYTES (64 * KIB)

enum block_event_kind {
    EVENT_RESET,
    EVENT_STORED,
    EVENT_REMOVED,
    EVENT_SYNCED,
    EVENT_KINDS,
};

/* Its annex follows it, with no padding. */
struct block_event {
    uint8_t kind;
    uint8_t tier; /* IN_RAM or ON_SSD; 0 for a reset or a sync */
    uint16_t group;
    uint32_t annex_bytes;
    struct key key;
    struct key parent; /* zeros for none */
};

/* Takes the next event, whose annex stays where it lies. False if none is left, or it is garbage.
 */
bool block_event_read(struct reader *events, struct block_event *event, const char **annex);

struct event_reader {
    int socket_fd; /* -1 without a connection */
    bool has_asked;
    struct message message;
    struct reader events; /* what is left of it */
};

/* Takes the socket, also if it fails. After either, call event_reader_close(). */
int event_reader_open(struct event_reader *reader, int socket_fd, const char *command,
                      const char *subject, bool wants_annexes, struct error *error);
void event_reader_close(struct event_reader *reader);

/*
 * Waits until `events` has some, and returns 1; or 0 at the deadline, or once `wake_fd` is
 * readable. `wanted` is about how many to ask for. An error ends the connection, even with events
 * left.
 */
int event_reader_await(struct event_reader *reader, uint32_t wanted, int wake_fd,
                       int64_t deadline_ns, struct error *error);
