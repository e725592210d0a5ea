#include "sidecar/admin/answer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "shmipc/message.h"

// NOLINTNEXTLINE(readability-non-const-parameter): struct message has them without const
int answer_send(int socket_fd, const json_t *result, int *fds, uint32_t fd_count,
                int64_t timeout_ns, struct error *error)
{
    char *text = json_dumps(result, JSON_COMPACT);
    if (!text)
        return FAIL_MEMORY(error);
    struct message answer = {.type = MESSAGE_ANSWER,
                             .bytes = (uint32_t)strlen(text),
                             .payload = text,
                             .fds = fds,
                             .fd_count = fd_count};
    int code = message_send(socket_fd, &answer, clock_now_ns() + timeout_ns, error);
    free(text);
    return code;
}
