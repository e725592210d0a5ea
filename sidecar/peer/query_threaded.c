/* A query connection whose thread makes the blocking calls of meta/directory.h. */
#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/thread.h"
#include "base/util.h"
#include "meta/back_end.h"
#include "sidecar/peer/query_connection.h"

enum command {
    NO_COMMAND,
    OPEN,
    CLOSE,
    PING,
    PLAN,
    EXIT
};

struct threaded {
    struct query_connection base;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum command command; /* that the thread has yet to begin; it voids the result of the last */
    int64_t deadline_ns;
    int code; /* -EINPROGRESS while there is no result */
    struct error error;

    /* The thread's from PLAN until its result. A copy, as another connection may answer first. */
    struct plan_question question;
    struct namespace_id id;
    struct address excluded[PLAN_EXCLUDED];
    struct key keys[PLAN_KEYS];
    uint8_t held[PLAN_KEYS];
};

/* ---- On its own thread ---- */

static int carry_out(struct threaded *threaded, struct directory **directory, enum command command,
                     int64_t deadline_ns, struct error *error)
{
    if (command == PING)
        return directory_ping(*directory, deadline_ns, error);
    if (command == PLAN)
        return directory_plan(*directory, &threaded->question, &threaded->base.plan, deadline_ns,
                              error);
    directory_close(*directory);
    *directory = NULL;
    return command == OPEN
               ? directory_connect(directory, threaded->base.location, deadline_ns, error)
               : -EINPROGRESS;
}

static void *run(void *argument)
{
    struct threaded *threaded = argument;
    struct directory *directory = NULL;
    for (enum command command = NO_COMMAND; command != EXIT;) {
        pthread_mutex_lock(&threaded->lock);
        while ((command = threaded->command) == NO_COMMAND)
            pthread_cond_wait(&threaded->changed, &threaded->lock);
        threaded->command = NO_COMMAND;
        int64_t deadline_ns = threaded->deadline_ns;
        pthread_mutex_unlock(&threaded->lock);

        struct error error = {""};
        int code = carry_out(threaded, &directory, command, deadline_ns, &error);

        pthread_mutex_lock(&threaded->lock);
        if (threaded->command == NO_COMMAND) {
            threaded->code = code;
            threaded->error = error;
        }
        pthread_mutex_unlock(&threaded->lock);
        eventfd_write(threaded->base.wake_fd, 1);
    }
    return NULL;
}

/* ---- On the directory client's ---- */

static void send_command(struct query_connection *connection, enum command command,
                         int64_t deadline_ns)
{
    struct threaded *threaded = (struct threaded *)connection;
    pthread_mutex_lock(&threaded->lock);
    threaded->command = command;
    threaded->deadline_ns = deadline_ns;
    threaded->code = -EINPROGRESS;
    pthread_mutex_unlock(&threaded->lock);
    pthread_cond_signal(&threaded->changed);
}

static int create(struct query_connection **connection, const struct directory_location *location,
                  int wake_fd, struct error *error)
{
    struct threaded *threaded = calloc(1, sizeof *threaded);
    if (!threaded)
        return FAIL_MEMORY(error);
    threaded->base.location = location;
    threaded->base.wake_fd = wake_fd;
    threaded->base.watch.fd = -1;
    threaded->base.encryption = location->uses_tls ? "tls" : "none";
    threaded->code = -EINPROGRESS;
    pthread_mutex_init(&threaded->lock, NULL);
    pthread_cond_init(&threaded->changed, NULL);
    int code = thread_start(&threaded->thread, "query", run, threaded, error);
    if (code == 0)
        *connection = &threaded->base;
    else
        free(threaded);
    return code;
}

static bool destroy(struct query_connection *connection, int64_t deadline_ns)
{
    struct threaded *threaded = (struct threaded *)connection;
    send_command(connection, EXIT, 0);
    if (!thread_join_within(threaded->thread, MAX(deadline_ns - clock_now_ns(), SECOND)))
        return false;
    free(threaded);
    return true;
}

static int begin_opening(struct query_connection *connection, int64_t deadline_ns,
                         struct error *error)
{
    (void)error;
    send_command(connection, OPEN, deadline_ns);
    return 0;
}

static void hang_up(struct query_connection *connection)
{
    send_command(connection, CLOSE, 0);
}

static void ask(struct query_connection *connection, const struct plan_question *question,
                int64_t deadline_ns)
{
    struct threaded *threaded = (struct threaded *)connection;
    if (question) {
        struct plan_question *copy = &threaded->question;
        *copy = *question;
        copy->id = memcpy(&threaded->id, question->id, sizeof threaded->id);
        copy->keys = memcpy(threaded->keys, question->keys, copy->key_count * sizeof *copy->keys);
        copy->held = memcpy(threaded->held, question->held, copy->key_count);
        copy->excluded = memcpy(threaded->excluded, question->excluded,
                                copy->excluded_count * sizeof *copy->excluded);
    }
    send_command(connection, question ? PLAN : PING, deadline_ns);
}

static int advance(struct query_connection *connection, const struct plan_question *question,
                   int64_t deadline_ns, struct error *error)
{
    (void)question, (void)deadline_ns;
    struct threaded *threaded = (struct threaded *)connection;
    pthread_mutex_lock(&threaded->lock);
    int code = threaded->code;
    if (code != -EINPROGRESS)
        *error = threaded->error;
    threaded->code = -EINPROGRESS;
    pthread_mutex_unlock(&threaded->lock);
    return code;
}

const struct query_connection_kind threaded_connection = {
    MAX_QUERY_CONNECTIONS, 1, create, destroy, begin_opening, hang_up, ask, advance,
};
