/*
 * Each device's memory, which contexts and allocations use up. A process shows the others what it
 * holds as the size of a file in the faults folder, and the files of dead processes do not count.
 */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/util.h"
#include "tests/cuda/stand_in.h"

#define DEFAULT_MIB (80 << 10)

static int64_t held_bytes[DEVICE_COUNT];

static int64_t total_bytes(void)
{
    return setting("STAND_IN_MEMORY_MIB", DEFAULT_MIB) << 20;
}

static void publish(int device)
{
    char name[48];
    snprintf(name, sizeof name, "holds.%d.%d", device, getpid());
    int fd = open_in_faults(name, O_WRONLY | O_CREAT);
    if (fd < 0)
        return;
    if (ftruncate(fd, held_bytes[device]) != 0)
        abort();
    close(fd);
}

static int64_t held_by_others(int device)
{
    char prefix[24];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "holds.%d.", device);
    const char *path = getenv("STAND_IN_FAULTS");
    DIR *folder = path ? opendir(path) : NULL;
    if (!folder)
        return 0;
    int64_t bytes = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct stat file;
        if (strncmp(entry->d_name, prefix, length) != 0)
            continue;
        pid_t pid = (pid_t)strtol(entry->d_name + length, NULL, 10);
        if (pid != getpid() && kill(pid, 0) == 0 &&
            fstatat(dirfd(folder), entry->d_name, &file, 0) == 0)
            bytes += file.st_size;
    }
    closedir(folder);
    return bytes;
}

static int64_t free_bytes(int device)
{
    return MAX(total_bytes() - held_bytes[device] - held_by_others(device), 0);
}

bool budget_charge(int device, int64_t bytes)
{
    if (bytes > 0 && bytes > free_bytes(device))
        return false;
    held_bytes[device] += bytes;
    publish(device);
    return true;
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    ENTER(true);
    pthread_mutex_lock(&lock);
    *free = (size_t)free_bytes(current_context()->device);
    *total = (size_t)total_bytes();
    return unlock_with(CUDA_SUCCESS);
}
