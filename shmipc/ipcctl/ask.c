/* Reaching the sidecar that the command line names. */
#include <errno.h>
#include <unistd.h>

#include "shmipc/endpoint.h"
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
