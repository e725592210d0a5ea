/* ipcctl: looks into a live sidecar. */
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/options.h"
#include "base/show.h"
#include "base/text.h"
#include "shmipc/ipcctl/decode.h"
#include "shmipc/ipcctl/ipcctl.h"

#define COMMAND_NAMES                                                                              \
    "status|health|top|trace|why|doctor|clients|tenants|namespaces|rings|dump|estimate|record|"    \
    "follow|ssd|gpus|peers|flush|evict|drain|drop|erase|erasures|forget"

/* In the order of COMMAND_NAMES. */
static const struct command {
    const char *name;
    const char *columns;      /* NULL for one line a field */
    channel_visitor *decoder; /* NULL if the sidecar writes the answer */
    bool may_take_long;
    const char *argument; /* in brackets if it may be left out */
    void (*show)(json_t *answer);
    int (*run)(const struct settings *settings, struct error *error);
} commands[] = {
    {"status"},
    {"health"},
    {"top", .run = top_run},
    {"trace", .run = trace_run},
    {"why", .argument = "[INSTANCE]", .show = why_show},
    {"doctor"},
    {"clients",
     "client pid tenant instance model role shard namespace missing_shards memory mapped_bytes "
     "in_flight leases saved_bytes loaded_bytes"},
    {"tenants", "tenant has_quota pool_bytes used_bytes blocks namespaces clients lookup_keys "
                "hit_keys evicted_blocks socket"},
    {"namespaces",
     "namespace tenant instances shards blocks used_bytes ssd_blocks ssd_bytes model label"},
    {"rings",
     "client sq_head sq_tail sq_depth running cq_head cq_tail cq_depth sidecar_sleeps "
     "client_sleeps oldest_seconds instance",
     decode_rings},
    {"dump", "client position id op keys lease age_seconds state count outcome", decode_entries},
    {"estimate", .may_take_long = true, .show = estimate_show},
    {"record", .argument = "[FILE]", .run = record_run},
    {"follow", .argument = "NAMESPACE", .run = follow_run},
    {"ssd", "ring state share io direct registered_bytes size_bytes head tail generations "
            "late_completions_discarded checksum_failures read_errors write_errors path problem"},
    {"gpus",
     "uuid piece_bytes clients op method chosen_by batch_bytes_a_second "
     "2d_bytes_a_second plain_bytes_a_second calls pieces fallback_pieces no_batch_because"},
    {"peers", "address role state transport encryption streams ram_blocks ssd_blocks moved_bytes "
              "missing_blocks late_blocks lost_pins failures note"},
    {"flush", .may_take_long = true},
    {"evict", .may_take_long = true},
    {"drain", .run = drain_run},
    {"drop", .may_take_long = true, .argument = "NAMESPACE"},
    {"erase", .argument = "[...]", .run = erase_run},
    {"erasures", .argument = "[ID]", .run = erasures_run},
    {"forget", .argument = "HOST"},
};

static int decode(const struct command *command, const struct settings *settings, json_t **rows,
                  struct error *error)
{
    int socket_fd = sidecar_connect(settings, error);
    if (socket_fd < 0)
        return socket_fd;
    struct decoding decoding = {
        .rows = *rows = json_array(), .client = settings->client, .last = settings->last};
    int code = channels_visit(socket_fd, command->decoder, &decoding, error);
    close(socket_fd);
    return code;
}

static int ask_and_show(const struct command *command, const struct settings *settings,
                        struct error *error)
{
    json_t *answer = NULL;
    int64_t timeout_ns = ANSWER_NS + (command->may_take_long ? COMMAND_WORK_NS : 0);
    int code = command->decoder ? decode(command, settings, &answer, error)
                                : sidecar_ask(settings, command->name, settings->argument,
                                              timeout_ns, &answer, error);
    if (code == 0 && settings->as_json)
        show_json(answer);
    else if (code == 0 && command->columns)
        show_table(answer, command->columns);
    else if (code == 0)
        (command->show ? command->show : show_fields)(answer);
    json_decref(answer);
    return code;
}

/* The checks are kvringd's, so that they use its options and its code. */
static int become_doctor(char **argv)
{
    static char flag[] = "--doctor", name[] = "kvringd", json[] = "--log-format=json";
    char self[PATH_MAX] = "", beside[PATH_MAX + sizeof name];
    argv[0] = name;
    argv[1] = flag;
    for (char **argument = argv; *argument; argument++)
        *argument = strcmp(*argument, "--json") == 0 ? json : *argument;
    if (readlink("/proc/self/exe", self, sizeof self - 1) > 0) {
        snprintf(beside, sizeof beside, "%s/%s", dirname(self), name);
        execv(beside, argv);
    }
    execvp(name, argv);
    perror("ipcctl: doctor needs kvringd, beside ipcctl or on the PATH");
    return EXIT_FAILURE;
}

static const char usage[] =
    "COMMAND [OPTION]...\nLooks into a live kvring sidecar. A tenant's socket shows only what is "
    "that tenant's.\n\nCommands:\n"
    "  status          the pool and the counters\n"
    "  health          fail if the sidecar is stuck, so that a restart would help\n"
    "  top             a live view of throughput, hit ratio and ring depth\n"
    "  trace           follow operations as they end, with their timings\n"
    "  why [INSTANCE]  explain the misses of each attached engine\n"
    "  doctor          try what kvringd needs of this host; takes kvringd's options, and --json\n"
    "  clients         who is attached\n"
    "  tenants         each tenant's socket, room and use\n"
    "  namespaces      what is stored, and for whom\n"
    "  rings           heads, tails, who sleeps, and the oldest unanswered entry\n"
    "  dump            the entries of the rings, decoded\n"
    "  estimate        the hit ratio with half, twice and four times the RAM and the SSD\n"
    "  record [FILE]   write a trace of keyed hashes, for kvring-bench size\n"
    "  follow NAMESPACE\n"
    "                  list a namespace's blocks, and then each that comes to or leaves a tier\n"
    "\nWith the admin socket:\n"
    "  ssd             each SSD ring: its mode, head, tail, generations and faults\n"
    "  gpus            the copy method of each GPU and layout, and the rates that chose it\n"
    "  peers           the hosts that this one fetches from, and those that fetch from it\n"
    "  flush           wait until the SSD and the directory have caught up\n"
    "  evict           flush, then empty the RAM and keep the SSD\n"
    "  drain           write what only RAM holds to the SSD, or hand the blocks to peers\n"
    "  drop NAMESPACE  remove a namespace's blocks from this host for good\n"
    "  erase namespace ID | tenant NAME | tag TAG [TENANT]\n"
    "                  remove those blocks from every host for good, and say who has confirmed\n"
    "  erasures [ID]   the latest erasures, or which hosts have confirmed one\n"
    "  forget HOST     stop waiting for the confirmations of a host that is gone for good";

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "doctor") == 0)
        return become_doctor(argv);
    struct settings settings = {0};
    const struct option_spec options[] = {
        {"socket", OPTION_TEXT, &settings.socket, "PATH", NULL,
         "The sidecar's socket, if not the default. Its default admin socket is tried first."},
        {"admin-socket", OPTION_TEXT, &settings.admin_socket, "PATH", NULL,
         "The admin socket, if kvringd was given one. It wins over --socket."},
        {"json", OPTION_SWITCH, &settings.as_json, NULL, "off",
         "Print JSON, which has every field."},
        {"client", OPTION_COUNT, &settings.client, "N", "0",
         "rings, dump, trace: only this client."},
        {"last", OPTION_COUNT, &settings.last, "N", "16",
         "dump: answered entries to show of each client.", 0, IPC_RING_SLOTS},
        {"count", OPTION_COUNT, &settings.count, "N", "0",
         "top, trace, record, follow: stop after so many samples, operations, lookups or events. 0 "
         "goes on."},
        {"snapshot", OPTION_SWITCH, &settings.stops_when_synced, NULL, "off",
         "follow: stop once every block has been listed."},
        {"annexes", OPTION_SWITCH, &settings.shows_annexes, NULL, "off",
         "follow: also print each annex, in hexadecimal. An annex may hold the prompt."},
        {"duration", OPTION_DURATION, &settings.duration_ns, "TIME", NULL,
         "record: stop after so long. Default: at SIGINT or SIGTERM.", MILLISECOND},
        {"interval", OPTION_DURATION, &settings.interval_ns, "TIME", "1s",
         "top, drain: the time between samples, or between lines of progress.", 10 * MILLISECOND,
         60 * MINUTE},
        {"slower-than", OPTION_DURATION, &settings.slower_than_ns, "TIME", "0",
         "trace: only operations that took longer."},
        {"to", OPTION_LIST, &settings.to, "WHERE", NULL,
         "drain: ssd, peers, or HOST:PORT,... The default is the SSD if there is one."},
        {"limit", OPTION_SIZE, &settings.limit_bytes, "SIZE", NULL,
         "drain: only so much, of the most valuable blocks.", 4 * KIB},
        {"local", OPTION_SWITCH, &settings.is_local, NULL, "off", "erase: on this host alone."},
        {"overwrite", OPTION_SWITCH, &settings.overwrites, NULL, "off",
         "erase: also overwrite the bytes, in RAM and on the disks."},
        {"force", OPTION_SWITCH, &settings.is_forced, NULL, "off",
         "erase: for a tenant that this host does not know."},
        {"wait", OPTION_DURATION, &settings.timeout_ns, "TIME", "2m",
         "erase, erasures: how long to wait for confirmations. The work goes on after that.",
         MILLISECOND, 24 * 60 * MINUTE},
        {0},
    };
    const struct program program = {"ipcctl", usage, options, .max_words = 4};
    unsigned words = options_parse(&program, argc, argv);
    if (words == 0)
        options_refuse(&program, "give a command: %s. See --help", COMMAND_NAMES);
    const struct command *command =
        &commands[options_choose(&program, "the command", argv[0], COMMAND_NAMES)];
    const char *wanted = command->argument ? command->argument : "";
    if (strcmp(command->name, "doctor") == 0)
        options_refuse(&program, "write it as: ipcctl doctor [OPTION]...");
    if (command->run != erase_run && (*wanted == '[' ? words > 2 : words != (*wanted ? 2 : 1)))
        options_refuse(&program, "write it as: ipcctl %s %s", command->name, wanted);
    settings.argument = words == 2 ? argv[1] : "";
    settings.words = argv + 1;
    settings.word_count = words - 1;

    struct error error;
    int code =
        command->run ? command->run(&settings, &error) : ask_and_show(command, &settings, &error);
    if (code != 0) {
        text_make_printable(error.text);
        fprintf(stderr, "ipcctl: %s\n", error.text);
    }
    return code ? EXIT_FAILURE : EXIT_SUCCESS;
}
