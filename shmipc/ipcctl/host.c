#include "shmipc/ipcctl/host.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/json.h"
#include "base/thread.h"

#define PADDING " \t:=\"\n"

/* The rest of the first line of `file` that begins with `opening`. */
struct fact {
    const char *name, *file, *opening;
};

struct line {
    char text[256];
};

/* Without its padding, and with single blanks. Empty if there is no such line. */
static struct line read_line(const char *folder, const char *file, const char *opening)
{
    struct line found = {""}, line;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, file);
    FILE *in = fopen(path, "re");
    bool is_found = false;
    while (in && !is_found && fgets(line.text, sizeof line.text, in))
        is_found = strncmp(line.text, opening, strlen(opening)) == 0;
    if (in)
        fclose(in);
    char *rest = is_found ? line.text + strlen(opening) : NULL;
    rest = rest ? rest + strspn(rest, PADDING) : NULL;
    for (const char *word; (word = strsep(&rest, " \t\"\n"));) {
        size_t length = strlen(found.text);
        if (*word)
            snprintf(found.text + length, sizeof found.text - length, length ? " %s" : "%s", word);
    }
    text_make_printable(found.text);
    return found;
}

static void put_facts(json_t *object, const char *folder, const struct fact *facts)
{
    for (const struct fact *fact = facts; fact->name; fact++) {
        struct line line = read_line(folder, fact->file, fact->opening ? fact->opening : "");
        if (*line.text)
            json_put_text(object, fact->name, line.text);
    }
}

json_t *host_describe(void)
{
    static const struct fact facts[] = {
        {"system", "etc/os-release", "PRETTY_NAME"},
        {"processor", "proc/cpuinfo", "model name"},
        {"numa_nodes", "sys/devices/system/node/online"},
        {"load", "proc/loadavg"},
        {"memory", "proc/meminfo", "MemTotal"},
        {"available_memory", "proc/meminfo", "MemAvailable"},
        {"swap", "proc/meminfo", "SwapTotal"},
        {"memory_pressure", "proc/pressure/memory", "some"},
        {"io_pressure", "proc/pressure/io", "some"},
        {"huge_pages", "proc/meminfo", "HugePages_Total"},
        {"free_huge_pages", "proc/meminfo", "HugePages_Free"},
        {"transparent_huge_pages", "sys/kernel/mm/transparent_hugepage/shmem_enabled"},
        {"cgroup_memory_limit", "sys/fs/cgroup/memory.max"},
        {"cgroup_cpu_limit", "sys/fs/cgroup/cpu.max"},
        {"io_uring_disabled", "proc/sys/kernel/io_uring_disabled"},
        {"nvidia_driver", "proc/driver/nvidia/version", "NVRM version"},
        {0},
    };
    json_t *host = json_object();
    struct utsname kernel;
    if (uname(&kernel) == 0) {
        json_put_text(host, "kernel", kernel.release);
        json_put_text(host, "architecture", kernel.machine);
    }
    json_put_count(host, "processors", thread_cpu_count());
    json_put_count(host, "uid", geteuid());
    put_facts(host, "", facts);
    return host;
}

/* A count for each name, state and place of waiting, since a client's connection has a thread. */
static json_t *count_threads(const char *process)
{
    json_t *counts = json_object();
    char pattern[64];
    glob_t threads = {0};
    snprintf(pattern, sizeof pattern, "%s/task/*", process);
    if (glob(pattern, 0, NULL, &threads) != 0)
        return counts;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        const char *thread = threads.gl_pathv[i];
        char kind[3 * sizeof(struct line) + 8];
        snprintf(kind, sizeof kind, "%s: %s in %s", read_line(thread, "comm", "").text,
                 read_line(thread, "status", "State").text, read_line(thread, "wchan", "").text);
        json_put_count(counts, kind, json_count(counts, kind) + 1);
    }
    globfree(&threads);
    return counts;
}

json_t *host_describe_process(pid_t pid)
{
    static const struct fact facts[] = {
        {"state", "status", "State"},
        {"resident_memory", "status", "VmRSS"},
        {"locked_memory", "status", "VmLck"},
        {"swapped_memory", "status", "VmSwap"},
        {"processors", "status", "Cpus_allowed_list"},
        {"capabilities", "status", "CapEff"},
        {"seccomp", "status", "Seccomp:"},
        {"memlock_limits", "limits", "Max locked memory"},
        {"open_file_limits", "limits", "Max open files"},
        {0},
    };
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d", pid);
    json_t *process = json_object();
    json_put_count(process, "pid", (uint64_t)pid);
    put_facts(process, folder, facts);
    json_object_set_new(process, "threads", count_threads(folder));
    return process;
}
