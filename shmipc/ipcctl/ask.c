/* Reaching the sidecar that the command line names. */
#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <unistd.h>

#include "shmipc/ipcctl/decode.h"
#include "shmipc/ipcctl/ipcctl.h"

int sidecar_connect(const struct settings *settings, struct error *error)
{
    int fd = settings->admin_socket ? endpoint_connect(settings->admin_socket, error)
                                    : command_connect(settings->socket, error);
    if (fd == -EACCES && settings->admin_socket)
        return FAIL(error, EACCES,
                    "only kvringd's user may use %s; run ipcctl as that user, or as root",
                    settings->admin_socket);
    return fd >= 0 || fd == -EACCES
               ? fd
               : FAIL(error, ENOTCONN, "%s; start kvringd, or give its --socket", error->text);
}

int sidecar_ask(const struct settings *settings, const char *command, const char *argument,
                int64_t timeout_ns, json_t **result, struct error *error)
{
    int fd = sidecar_connect(settings, error);
    if (fd < 0)
        return fd;
    int code = command_ask_json(fd, command, argument, result, timeout_ns, error);
    close(fd);
    return code;
}

int sidecar_decode(const struct settings *settings, channel_visitor *decoder, json_t **rows,
                   struct error *error)
{
    int fd = sidecar_connect(settings, error);
    if (fd < 0)
        return fd;
    struct decoding decoding = {
        .rows = *rows = json_array(), .client = settings->client, .last = settings->last};
    int code = channels_visit(fd, decoder, &decoding, error);
    close(fd);
    return code;
}

struct endpoint_path kvringd_path(void)
{
    struct endpoint_path self = {""}, beside = {""};
    if (readlink("/proc/self/exe", self.text, sizeof self.text - 1) > 0)
        snprintf(beside.text, sizeof beside.text, "%s/kvringd", dirname(self.text));
    return access(beside.text, X_OK) == 0 ? beside : (struct endpoint_path){"kvringd"};
}
