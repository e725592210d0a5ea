/* `ipcctl follow`: a subscription to a namespace, with a line for each event. */
#include <errno.h>
#include <stdio.h>

#include "base/json.h"
#include "base/show.h"
#include "shmipc/ipcctl/ipcctl.h"
#include "shmipc/protocol.h"
#include "shmipc/subscription.h"

#define WANTED_EVENTS 1024

/* Valid until the next call. */
static const char *in_hex(const void *data, size_t bytes)
{
    static const char digits[] = "0123456789abcdef";
    static char text[2 * MAX_ANNEX_BYTES + 1];
    for (size_t i = 0; i < bytes; i++) {
        text[2 * i] = digits[((const uint8_t *)data)[i] >> 4];
        text[2 * i + 1] = digits[((const uint8_t *)data)[i] & 15];
    }
    text[2 * bytes] = '\0';
    return text;
}

static json_t *describe(const struct block_event *event, const char *annex, bool shows_annexes)
{
    static const char *const kinds[EVENT_KINDS] = {"reset", "stored", "removed", "synced"};
    json_t *object = json_object();
    json_put_text(object, "kind", kinds[event->kind]);
    if (event->kind != EVENT_STORED && event->kind != EVENT_REMOVED)
        return object;
    json_put_text(object, "tier", event->tier == IN_RAM ? "ram" : "ssd");
    json_put_count(object, "group", event->group);
    json_put_text(object, "id", in_hex(&event->key, sizeof event->key));
    if (event->kind == EVENT_STORED)
        json_put_text(object, "parent",
                      key_is_none(event->parent) ? NULL
                                                 : in_hex(&event->parent, sizeof event->parent));
    if (event->kind == EVENT_STORED && shows_annexes)
        json_put_text(object, "annex", in_hex(annex, event->annex_bytes));
    return object;
}

static void print_text(const json_t *event)
{
    if (json_object_get(event, "id"))
        printf("%-7s %s group=%s id=%s", json_text(event, "kind"), json_text(event, "tier"),
               show_field(event, "group").text, json_text(event, "id"));
    else
        fputs(json_text(event, "kind"), stdout);
    if (*json_text(event, "parent"))
        printf(" parent=%s", json_text(event, "parent"));
    if (*json_text(event, "annex"))
        printf(" annex=%s", json_text(event, "annex"));
    putchar('\n');
}

static void print(const struct settings *settings, const struct block_event *event,
                  const char *annex)
{
    json_t *object = describe(event, annex, settings->shows_annexes);
    if (settings->as_json)
        show_json_line(object);
    else
        print_text(object);
    json_decref(object);
}

static int print_events(const struct settings *settings, struct event_reader *reader,
                        struct error *error)
{
    for (uint64_t count = 0;;) {
        int code = event_reader_await(reader, WANTED_EVENTS, -1, NEVER, error);
        if (code < 0 && count == 0)
            return code;
        if (code < 0) {
            print(settings, &(struct block_event){EVENT_RESET}, NULL);
            return FAIL(error, -code, "the sidecar has ended the subscription: %s", error->text);
        }
        struct block_event event;
        for (const char *annex; block_event_read(&reader->events, &event, &annex);) {
            print(settings, &event, annex);
            if (++count == settings->count ||
                (settings->stops_when_synced && event.kind == EVENT_SYNCED))
                return 0;
        }
        if (fflush(stdout) != 0)
            return FAIL_ERRNO(error, "cannot write to the standard output");
    }
}

int follow_run(const struct settings *settings, struct error *error)
{
    int socket_fd = sidecar_connect(settings, error);
    if (socket_fd < 0)
        return socket_fd;
    struct event_reader reader;
    int code = event_reader_open(&reader, socket_fd, SUBSCRIBE_TO_NAMESPACE, settings->argument,
                                 settings->shows_annexes, error);
    if (code == 0)
        code = print_events(settings, &reader, error);
    event_reader_close(&reader);
    return code;
}
