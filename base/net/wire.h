/*
 * Frames on a TCP connection, with or without TLS: a type and a length of 32 bits each, then the
 * body, all little-endian.
 *
 * One thread uses a wire. Every wait also sends what is queued, so two sides that both write cannot
 * block each other. After -ETIMEDOUT from wire_receive() or wire_flush() nothing is lost and the
 * call can be made again: a deadline of 0 only looks. After any other error, close the wire.
 */
#pragma once

#include <sys/uio.h>

#include "base/bytes.h"
#include "base/error.h"
#include "base/negotiation.h"
#include "base/net/features.h"
#include "base/net/tls.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are written as they lie");

enum common_frame {
    FRAME_GOODBYE = 1, /* a sentence: why the connection closes */
    FRAME_HELLO,
    FRAME_PROOF,
    FIRST_SERVICE_FRAME = 16,
};

struct wire {
    int fd;
    struct tls_session *tls; /* NULL in the clear; the wire frees it */
    bool reads_exactly;      /* while the next bytes may be TLS's */
    struct writer out;
    size_t sent_bytes, open_frame;
    char *in;
    size_t in_start, in_end, in_capacity;
    struct protocol_agreement agreement; /* from the handshake on */
};

/* Its body is valid until the next call that receives. */
struct frame {
    uint32_t type;
    struct reader body;
};

/* Takes the socket, which is non-blocking. */
struct wire wire_open(int fd);

/* With a reason, tries to tell the other side. Does nothing to a wire whose fd is -1. */
void wire_close(struct wire *wire, const char *reason);

/* Queues a frame, whose body is what is written between the two. */
struct writer *wire_begin(struct wire *wire, uint32_t type);
void wire_end(struct wire *wire);

/* In place of wire_end(): takes the frame back. */
void wire_abandon(struct wire *wire);

int wire_flush(struct wire *wire, int64_t deadline_ns, struct error *error);

/* -ECONNRESET at the end of the stream; -ECONNABORTED, with its reason, for a goodbye. */
int wire_receive(struct wire *wire, struct frame *frame, uint32_t max_bytes, int64_t deadline_ns,
                 struct error *error);

/* Has the next call receive the frame that was just received, whose body has not been read. */
void wire_put_back(struct wire *wire, const struct frame *frame);

/* Like wire_receive(), and -EPROTO for a frame of any other type. */
int wire_expect(struct wire *wire, uint32_t type, struct reader *body, uint32_t max_bytes,
                int64_t deadline_ns, struct error *error);

/*
 * Bytes outside any frame, not copied on their way, in at most IOV_MAX parts, none of them empty.
 * These two never wait, and give the bytes that were moved, perhaps none. Queued frames go first.
 * Bytes that were not sent must be offered again, unchanged, before any frame is queued.
 */
ssize_t wire_send_some(struct wire *wire, const struct iovec *parts, size_t count,
                       struct error *error);
ssize_t wire_receive_some(struct wire *wire, const struct iovec *parts, size_t count,
                          struct error *error);

/* Frees the buffers that are empty. The last frame's body is no longer valid. */
void wire_trim(struct wire *wire);

/* The handshake of the session in `tls`. After -ETIMEDOUT it can be called again. */
int wire_shake_tls(struct wire *wire, int64_t deadline_ns, struct error *error);

/* What to poll the socket for, once wire_receive() has timed out. */
short wire_poll_events(const struct wire *wire);

/* -EPROTO, naming `what`, unless the body was read exactly to its end. */
int wire_check_end(const struct reader *body, const char *what, struct error *error);
