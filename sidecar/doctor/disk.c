#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/mapping.h"
#include "sidecar/doctor/checks.h"

/* A registered buffer of shared memory, as the pool is. Returns a negative errno value. */
static int write_by_io_uring(struct io_uring *uring)
{
    struct error ignored;
    struct io_uring_cqe *completion;
    int fd = mapping_create_sealed("doctor", 2 * PAGE_BYTES, 0, &ignored);
    char *page = fd < 0 ? NULL : mapping_share(fd, 0, PAGE_BYTES);
    int code =
        page ? io_uring_register_buffers(uring, &(struct iovec){page, PAGE_BYTES}, 1) : -ENOMEM;
    if (code < 0)
        return code;
    io_uring_prep_write_fixed(io_uring_get_sqe(uring), fd, page, PAGE_BYTES, PAGE_BYTES, 0);
    if ((code = io_uring_submit(uring)) < 0 || (code = io_uring_wait_cqe(uring, &completion)) < 0)
        return code;
    return completion->res == PAGE_BYTES ? 0 : completion->res < 0 ? completion->res : -EIO;
}

void check_io_uring(const struct doctor_config *config)
{
    struct io_uring uring;
    int code = io_uring_queue_init(1, &uring, 0);
    if (code == 0)
        code = write_by_io_uring(&uring);
    if (code == 0)
        doctor_note("io_uring", VERDICT_OK, NULL, "a write from a registered buffer works");
    else
        doctor_note("io_uring", config->ssd.io == SSD_IO_URING ? VERDICT_FAILED : VERDICT_WARNING,
                    code == -ENOMEM ? "raise the memlock limit"
                                    : "run the container with kvring's seccomp.json; on a host, "
                                      "sysctl kernel.io_uring_disabled=0",
                    "%s, so SSD rings need threads, which are slower", strerror(-code));
}

static void try_direct_io(const char *directory)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/kvring-doctor-XXXXXX", directory);
    int fd = mkstemp(path);
    if (fd < 0) {
        doctor_note("O_DIRECT", VERDICT_FAILED, "create the folder, and give it to kvringd's user",
                    "cannot create a file in %s: %m", directory);
        return;
    }
    unlink(path);
    if (ssd_ring_file_try_direct(fd))
        doctor_note("O_DIRECT", VERDICT_OK, NULL, "a write and a read work in %s", directory);
    else
        doctor_note("O_DIRECT", VERDICT_WARNING,
                    "put --ssd-dir on ext4 or XFS, on a disk with room",
                    "%s: %m, so its ring would go through the page cache", directory);
    close(fd);
}

/* Without --ssd-size the folders are a running sidecar's, which has passed these checks. */
static void try_start(const struct ssd_config *config)
{
    struct error error;
    if (config->directories.count == 0 || config->bytes == 0)
        return;
    if (ssd_check_beside(config, &error) == 0) {
        doctor_note("SSD", VERDICT_OK, NULL, "the rings can be opened, and their disks have room");
        return;
    }
    char *fix = strstr(error.text, "; ");
    if (fix)
        *fix = '\0';
    doctor_note("SSD", VERDICT_FAILED, fix ? fix + 2 : "correct --ssd-dir, or repair the disk",
                "%s", error.text);
}

void check_direct_io(const struct doctor_config *config)
{
    const struct option_list *directories = &config->ssd.directories;
    try_start(&config->ssd);
    for (unsigned i = 0; i < directories->count; i++)
        try_direct_io(directories->items[i]);
    if (directories->count == 0)
        doctor_note("O_DIRECT", VERDICT_SKIPPED, NULL, "there is no --ssd-dir");
}
