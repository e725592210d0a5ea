#include "sidecar/peer/identity.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/fd.h"
#include "base/text.h"

/* Where /proc is hidden, the machine's name has to do. */
static uint64_t id_of_kernel(const char *machine)
{
    char boot_id[64];
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    ssize_t bytes = fd < 0 ? 0 : read(fd, boot_id, sizeof boot_id);
    fd_close(&fd);
    return bytes > 0 ? XXH3_64bits(boot_id, (size_t)bytes) : XXH3_64bits(machine, strlen(machine));
}

/* Of a name within a folder or a network namespace, by whatever path that is reached. */
static uint64_t id_of_name(uint64_t kernel, const char *place, const char *name)
{
    struct stat status;
    uint64_t seed = XXH3_64bits_withSeed(place, strlen(place), kernel);
    if (stat(place, &status) == 0) {
        uint64_t file[] = {status.st_dev, status.st_ino};
        seed = XXH3_64bits_withSeed(file, sizeof file, kernel);
    }
    return XXH3_64bits_withSeed(name, strlen(name), seed) | 1;
}

struct claim identity_make_claim(const struct address_parts *bound, const char *erasure_log)
{
    char machine[HOST_NAME_MAX + 1] = "", folder[PATH_MAX];
    gethostname(machine, sizeof machine - 1);
    text_copy(folder, sizeof folder, erasure_log);
    const char *slash = strrchr(erasure_log, '/');
    struct address port = address_join(bound);
    uint64_t kernel = id_of_kernel(machine);
    struct claim claim = {{id_of_name(kernel, "/proc/self/ns/net", port.text),
                           id_of_name(kernel, dirname(folder), slash ? slash + 1 : erasure_log)}};
    snprintf(claim.host, sizeof claim.host, "%.32s (listening on %.47s)", machine, port.text);
    return claim;
}
