#include "shmipc/subscription.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/fd.h"
#include "shmipc/protocol.h"

#define MESSAGE_NS SECOND /* for the rest of one that has begun */

bool block_event_read(struct reader *events, struct block_event *event, const char **annex)
{
    if (events->left == 0)
        return false;
    read_bytes(events, event, sizeof *event);
    bool names_block = event->kind == EVENT_STORED || event->kind == EVENT_REMOVED;
    events->failed |= event->kind >= EVENT_KINDS || event->group >= MAX_GROUPS ||
                      (names_block && event->tier != IN_RAM && event->tier != ON_SSD) ||
                      event->annex_bytes > MIN(events->left, MAX_ANNEX_BYTES);
    if (events->failed)
        return false;
    *annex = events->at;
    events->at += event->annex_bytes;
    events->left -= event->annex_bytes;
    return true;
}

int event_reader_open(struct event_reader *reader, int socket_fd, const char *command,
                      const char *subject, bool wants_annexes, struct error *error)
{
    const char *prefix = wants_annexes ? WITH_ANNEXES : WITHOUT_ANNEXES;
    struct writer text = {0};
    *reader = (struct event_reader){.socket_fd = socket_fd};
    write_text(&text, command);
    write_bytes(&text, prefix, strlen(prefix));
    write_text(&text, subject);
    struct message message = {MESSAGE_COMMAND, (uint32_t)text.bytes, .payload = text.data};
    int code = text.failed ? FAIL_MEMORY(error)
                           : message_send(socket_fd, &message, clock_now_ns() + MESSAGE_NS, error);
    free(text.data);
    return code == -ECONNRESET ? 0 : code; /* the goodbye says why */
}

void event_reader_close(struct event_reader *reader)
{
    fd_close(&reader->socket_fd);
    message_free(&reader->message);
    *reader = (struct event_reader){.socket_fd = -1};
}

static int receive(struct event_reader *reader, struct error *error)
{
    message_free(&reader->message);
    reader->events = (struct reader){0};
    reader->has_asked = false;
    int code = message_expect(reader->socket_fd, MESSAGE_EVENTS, &reader->message,
                              clock_now_ns() + MESSAGE_NS, error);
    if (code == 0)
        reader->events = (struct reader){reader->message.payload, reader->message.bytes};
    return code;
}

int event_reader_await(struct event_reader *reader, uint32_t wanted, int wake_fd,
                       int64_t deadline_ns, struct error *error)
{
    if (reader->events.failed)
        return FAIL(error, EPROTO, "the sidecar sent an impossible event");
    bool has_events = reader->events.left > 0;
    if (!has_events && !reader->has_asked) {
        struct message more = {MESSAGE_MORE, sizeof wanted, .payload = (char *)&wanted};
        int code = message_send(reader->socket_fd, &more, clock_now_ns() + MESSAGE_NS, error);
        if (code != 0 && code != -ECONNRESET)
            return code;
        reader->has_asked = true;
    }
    struct pollfd watches[] = {{reader->socket_fd, POLLIN}, {wake_fd, POLLIN}};
    int ready = poll(watches, COUNT_OF(watches), has_events ? 0 : clock_poll_ms(deadline_ns));
    if (ready <= 0 || !watches[0].revents)
        return has_events;
    /* What a sidecar sent before it died is no longer true. */
    int code = receive(reader, error);
    if (code == 0 && watches[0].revents & POLLHUP)
        code = receive(reader, error);
    return code ? code : reader->events.left > 0;
}
