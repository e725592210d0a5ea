#include "sidecar/admin/record.h"

#include <errno.h>

#include "base/json.h"
#include "shmipc/message.h"
#include "sidecar/admin/answer.h"

#define ANSWER_BYTES (64 * KIB) /* and the rest of a line */
#define MAX_SILENCE_NS (10 * MINUTE)

_Static_assert(ADMIN == TAP_ALL_TENANTS, "a viewer's number is that of its recording");

struct recorder {
    struct admin *admin;
    uint32_t viewer;
    int socket_fd;
    struct recording *recording;
    bool is_tapped;
};

static struct traffic_queue **place_of(const struct recorder *recorder)
{
    return &recorder->admin->server->control.tap.recordings[recorder->viewer];
}

static void begin_tapping(struct admin *admin, void *argument)
{
    struct recorder *recorder = argument;
    (void)admin;
    recorder->is_tapped = !*place_of(recorder);
    if (recorder->is_tapped)
        *place_of(recorder) = &recorder->recording->queue;
}

static void end_tapping(struct admin *admin, void *argument)
{
    struct recorder *recorder = argument;
    (void)admin;
    *place_of(recorder) = NULL;
    recorder->is_tapped = false;
}

/* It has no deadline, since the control thread writes to the queue until it answers. */
static void stop(struct recorder *recorder)
{
    struct error ignored;
    while (recorder->is_tapped)
        admin_task_run(recorder->admin, end_tapping, recorder, &ignored);
}

/* NULL if memory ran out. */
static json_t *next_answer(struct recorder *recorder)
{
    struct recording *recording = recorder->recording;
    struct writer lines = {0};
    bool has_more = recording_read(recording, &lines, ANSWER_BYTES);
    bool has_ended = recording_has_ended(recording) || (!has_more && !recorder->is_tapped);
    json_t *answer =
        lines.failed ? NULL
                     : json_pack("{ss%sbsbsIsIsI}", "lines", lines.data ? lines.data : "",
                                 lines.bytes, "has_more", has_more, "has_ended", has_ended,
                                 "lookups", (json_int_t)recording->lookups, "saves",
                                 (json_int_t)recording->saves, "lost", (json_int_t)recording->lost);
    free(lines.data);
    return answer;
}

static int await_command(struct recorder *recorder, struct error *error)
{
    struct message command;
    int code = message_expect(recorder->socket_fd, MESSAGE_COMMAND, &command,
                              clock_now_ns() + MAX_SILENCE_NS, error);
    if (code == -ETIMEDOUT)
        return FAIL(error, ETIMEDOUT, "the recording was ended, as nobody read it for %.0f s",
                    clock_seconds(MAX_SILENCE_NS));
    if (code == -ECONNRESET)
        return FAIL(error, ECONNRESET, "the recording was cut off, as ipcctl or kvringd stopped");
    if (code != 0)
        return code;
    if (strcmp(command.payload, "stop") == 0)
        stop(recorder);
    message_free(&command);
    return 0;
}

static int converse(struct recorder *recorder, json_t **last_answer, struct error *error)
{
    for (int code = 0;;) {
        json_t *answer = next_answer(recorder);
        if (!answer || json_is_true(json_object_get(answer, "has_ended"))) {
            *last_answer = answer;
            return answer ? 0 : FAIL_MEMORY(error);
        }
        code = answer_send(recorder->socket_fd, answer, NULL, 0, ANSWER_SEND_NS, error);
        json_decref(answer);
        if (code != 0 || (code = await_command(recorder, error)) != 0)
            return code;
    }
}

int record_command(struct admin *admin, const struct question *question, int socket_fd,
                   json_t **result, struct error *error)
{
    struct recorder recorder = {admin, question->viewer, socket_fd};
    int code = recording_open(&recorder.recording, strtoull(question->argument, NULL, 10), error);
    if (code != 0)
        return code;
    code = admin_task_run(admin, begin_tapping, &recorder, error);
    if (code == 0 && !recorder.is_tapped)
        code = FAIL(error, EBUSY, "this socket is being recorded; stop the other `ipcctl record`");
    if (code == 0)
        code = converse(&recorder, result, error);
    stop(&recorder);
    recording_close(recorder.recording);
    return code;
}
