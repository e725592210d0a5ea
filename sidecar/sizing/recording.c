#include "sidecar/sizing/recording.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"

#define QUEUE_BYTES (16 * MIB)
#define ID_BITS 53 /* so that tools which read numbers as doubles keep them */

_Static_assert(RECORDING_SECRET_BYTES == crypto_shorthash_KEYBYTES, "it is a key of SipHash");

int recording_open(struct recording **opened, uint64_t max_lookups, struct error *error)
{
    struct recording *recording = calloc(1, sizeof *recording);
    int code = recording ? traffic_open(&recording->queue, QUEUE_BYTES, error) : FAIL_MEMORY(error);
    if (code != 0) {
        free(recording);
        return code;
    }
    recording->began_ns = clock_now_ns();
    recording->max_lookups = max_lookups;
    randombytes_buf(recording->secret, sizeof recording->secret);
    *opened = recording;
    return 0;
}

void recording_close(struct recording *recording)
{
    sodium_memzero(recording->secret, sizeof recording->secret);
    traffic_close(&recording->queue);
    free(recording);
}

static uint64_t disguise(const struct recording *recording, const uint64_t *words, size_t count)
{
    uint64_t hash;
    crypto_shorthash((unsigned char *)&hash, (const unsigned char *)words, count * sizeof *words,
                     recording->secret);
    return hash >> (64 - ID_BITS);
}

static uint64_t disguise_key(const struct recording *recording, uint64_t space, uint64_t id)
{
    return disguise(recording, (uint64_t[]){space, id}, 2);
}

__attribute__((format(printf, 2, 3))) static void print(struct writer *lines, const char *format,
                                                        ...)
{
    char text[128];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    write_bytes(lines, text, (size_t)length);
}

static void begin_line(const struct recording *recording, struct writer *lines, int64_t time_ns)
{
    print(lines, "{\"kvring\":%d,\"timestamp\":%" PRId64, TRACE_VERSION,
          (time_ns - recording->began_ns) / MILLISECOND);
}

static void write_losses(struct recording *recording, struct writer *lines, uint64_t lost,
                         int64_t time_ns)
{
    if (lost <= recording->lost)
        return;
    begin_line(recording, lines, time_ns);
    print(lines, ",\"lost\":%" PRIu64 "}\n", lost - recording->lost);
    recording->lost = lost;
}

static void write_event(struct recording *recording, struct writer *lines,
                        const struct traffic_event *event)
{
    begin_line(recording, lines, event->time_ns);
    print(lines, ",\"namespace\":%" PRIu64 ",\"block_bytes\":%" PRIu64,
          disguise(recording, &event->space, 1), event->key_bytes);
    if (event->has_parent)
        print(lines, ",\"parent_id\":%" PRIu64,
              disguise_key(recording, event->space, event->parent));
    if (event->kind == TRAFFIC_REPEAT)
        print(lines, ",\"repeat\":true");
    if (event->kind == TRAFFIC_SAVE)
        print(lines, ",\"saved_ids\":[");
    else
        print(lines, ",\"hit\":%u,\"hash_ids\":[", event->hit_count);
    for (uint32_t i = 0; i < event->id_count; i++)
        print(lines, "%s%" PRIu64, i ? "," : "",
              disguise_key(recording, event->space, recording->ids[i]));
    print(lines, "]}\n");
    recording->lookups += event->kind == TRAFFIC_LOOKUP;
    recording->saves += event->kind == TRAFFIC_SAVE;
}

bool recording_read(struct recording *recording, struct writer *lines, size_t bytes)
{
    struct traffic_event event;
    while (lines->bytes < bytes && !lines->failed && !recording_has_ended(recording)) {
        uint64_t lost = recording->queue.lost; /* before any event that is not there yet */
        if (!traffic_pop(&recording->queue, &event, recording->ids)) {
            write_losses(recording, lines, lost, clock_now_ns());
            return false;
        }
        write_losses(recording, lines, event.lost, event.time_ns);
        write_event(recording, lines, &event);
    }
    return !recording_has_ended(recording);
}
