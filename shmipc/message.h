/*
 * Messages on the Unix socket: the handshake, the goodbye, ipcctl's questions, and subscriptions.
 *
 * A message is a header, a payload and any number of descriptors. The header and MESSAGE_GOODBYE
 * stay the same in every protocol version, so a mismatch can always be explained. Every call waits
 * until its deadline at most, and none raises SIGPIPE.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/util.h"

#define MESSAGE_MAX_BYTES (16 * MIB)
#define MESSAGE_MAX_FDS 16384

enum message_type {
    MESSAGE_GOODBYE = 1, /* an errno value of 32 bits, then the reason as text */
    MESSAGE_ATTACH,      /* see attach.h */
    MESSAGE_WELCOME,     /* struct welcome; the channel, the sidecar's doorbell, perhaps a pidfd */
    MESSAGE_COMMAND,     /* from ipcctl: the command and its argument, as two texts */
    MESSAGE_ANSWER,      /* JSON text; for "channels", also one read-only descriptor each */
    MESSAGE_MORE,        /* 32 bits: about how many events a subscriber wants; see subscription.h */
    MESSAGE_EVENTS,      /* each a struct block_event and its annex */
};

struct message_header {
    uint32_t magic;
    uint32_t version; /* that the payload is written in */
    uint32_t type;
    uint32_t bytes;
    uint32_t fd_count;
};

struct welcome {
    uint64_t boot_id;
    uint64_t client;
};

enum welcome_fd {
    WELCOME_CHANNEL,
    WELCOME_DOORBELL,
    WELCOME_PIDFD,
};

struct message {
    uint32_t type;
    uint32_t bytes;
    uint32_t fd_count;
    char *payload; /* a received one is followed by a zero byte */
    int *fds;
};

int message_send(int socket_fd, const struct message *message, int64_t deadline_ns,
                 struct error *error);

/*
 * -ECONNRESET if the other side hung up, -EPROTONOSUPPORT for an unknown version, -EPROTO for
 * garbage. After success the caller owns the message and calls message_free().
 */
int message_receive(int socket_fd, struct message *message, int64_t deadline_ns,
                    struct error *error);

/* Like message_receive(), but any other type is an error, and a goodbye gives its own reason. */
int message_expect(int socket_fd, enum message_type type, struct message *message,
                   int64_t deadline_ns, struct error *error);

/* Hands one descriptor over to the caller. -1 if there is none at that position. */
int message_take_fd(struct message *message, uint32_t position);

/* Closes the descriptors that were not taken. */
void message_free(struct message *message);

void message_say_goodbye(int socket_fd, int code, const char *reason);

/* Returns a goodbye's negative errno value. */
int message_read_goodbye(const struct message *message, struct error *error);
