/*
 * Opens a TCP connection without ever blocking. A name is looked up in the background. Its
 * addresses are tried 100 ms apart, in alternating families, and the first to answer wins.
 * One thread uses a dial, and keeps the deadline.
 */
#pragma once

#include "base/error.h"

struct dial;

/* `address` is HOST:PORT. After a failure `dial` is NULL. */
int dial_begin(struct dial **dial, const char *address, struct error *error);

/* Readable whenever dial_advance() has something to do. It is the same until dial_end(). */
int dial_fd(const struct dial *dial);

/*
 * Gives the non-blocking socket, which is then the caller's, or -EINPROGRESS, with what it waits
 * for in `error`. After any other result only dial_end() is left.
 */
int dial_advance(struct dial *dial, struct error *error);

/* At any time. NULL is ignored. */
void dial_end(struct dial *dial);
