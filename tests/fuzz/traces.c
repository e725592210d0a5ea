#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/trace.h"
#include "tests/fuzz/fuzz.h"

bool fuzz_try(struct reader input)
{
    char path[32];
    struct trace trace;
    int fd = memfd_create("trace", 0);
    MUST(fd >= 0 && write(fd, input.at, input.left) == (ssize_t)input.left);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int code = trace_read(&trace, path, 4, &(struct error){""});
    close(fd);
    for (size_t i = 0; i < trace.request_count; i++) {
        const struct trace_request *request = &trace.requests[i];
        MUST(request->first_id + request->id_count <= trace.id_count &&
             request->id_count <= trace.longest);
    }
    for (size_t i = 0; i < trace.event_count; i++) {
        const struct trace_event *event = &trace.events[i];
        MUST(event->ids.first_id + event->ids.id_count <= trace.id_count &&
             event->ids.first_id >= event->has_parent && event->saved <= event->ids.id_count);
    }
    trace_free(&trace);
    return code == 0;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    static const char *const texts[] = {
        "\xef\xbb\xbf{\"input_length\": 9, \"hash_ids\": [1, 2, 3]}\r\n\n"
        "{\"input_length\": 4.0, \"hash_ids\": [1e3]}",
        "{\"kvring\":1,\"namespace\":7,\"block_bytes\":4096,\"hit\":1,\"hash_ids\":[1,2]}\n"
        "{\"kvring\":1,\"namespace\":7,\"block_bytes\":4096,\"repeat\":true,\"hit\":0,\"hash_ids\":"
        "[1]}\n"
        "{\"kvring\":1,\"namespace\":7,\"block_bytes\":4096,\"parent_id\":1,\"saved_ids\":[2]}\n"
        "{\"kvring\":1,\"lost\":3}\n",
    };
    if (number < COUNT_OF(texts))
        write_bytes(out, texts[number], strlen(texts[number]));
    return number < COUNT_OF(texts);
}
