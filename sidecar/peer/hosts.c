/* What an admin's thread asks the directory about the other hosts, on a connection of its own. */
#include "sidecar/peer/parts.h"

int cluster_list_hosts(struct cluster *cluster, struct directory_host **hosts, uint32_t *count,
                       int64_t deadline_ns, struct error *error)
{
    *hosts = NULL;
    *count = 0;
    if (!cluster)
        return 0;
    struct directory_thread caller = {.cluster = cluster};
    struct address self;
    uint32_t listed = 0;
    int code = directory_thread_connect(&caller, &self, deadline_ns, error);
    if (code == 0)
        code = directory_list_hosts(caller.directory, hosts, &listed, deadline_ns, error);
    directory_close(caller.directory);
    for (uint32_t i = 0; i < listed; i++) {
        if (strcmp((*hosts)[i].address.text, self.text) != 0)
            (*hosts)[(*count)++] = (*hosts)[i];
    }
    return code ? FAIL(error, -code, "the directory %s cannot list the hosts: %s",
                       cluster->location.shown, error->text)
                : 0;
}
