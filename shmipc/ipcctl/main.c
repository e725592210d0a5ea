/* ipcctl: looks into a live sidecar. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/completion.h"
#include "base/options.h"
#include "base/show.h"
#include "base/text.h"
#include "shmipc/ipcctl/decode.h"
#include "shmipc/ipcctl/ipcctl.h"

/* Without `run`, the sidecar's answer to the command of the same name is shown. */
struct action {
    const char *columns;      /* NULL for one line a field */
    channel_visitor *decoder; /* NULL if the sidecar writes the answer */
    bool may_take_long;
    void (*show)(json_t *answer);
    int (*run)(const struct settings *settings, struct error *error);
};

#define ACTION(...) (&(const struct action){__VA_ARGS__})

static const struct command_spec commands[] = {
    {"status", "the pool and the counters", ACTION(0), .heading = "Commands"},
    {"health", "fail if a new engine could not attach or be served", ACTION(0)},
    {"top", "a live view of throughput, hit ratio and ring depth", ACTION(.run = top_run)},
    {"trace", "follow operations as they end, with their timings", ACTION(.run = trace_run)},
    {"why", "explain the misses of each attached engine", ACTION(.show = why_show), "[INSTANCE]", 0,
     1},
    {"doctor", "try what kvringd needs of this host; takes kvringd's options, and --json"},
    {"report", "write a file for a bug report, with no secret, key or token in it",
     ACTION(.run = report_run), "[FILE] [-- KVRINGD_OPTION...]", 0, UINT_MAX},
    {"clients", "who is attached",
     ACTION("client pid tenant instance model role shard namespace missing_shards memory "
            "mapped_bytes in_flight leases saved_bytes loaded_bytes")},
    {"tenants", "each tenant's socket, room and use",
     ACTION("tenant has_quota pool_bytes used_bytes blocks namespaces clients lookup_keys "
            "hit_keys evicted_blocks socket")},
    {"namespaces", "what is stored, and for whom",
     ACTION(
         "namespace tenant instances shards blocks used_bytes ssd_blocks ssd_bytes model label")},
    {"rings", "heads, tails, who sleeps, and the oldest unanswered entry",
     ACTION("client sq_head sq_tail sq_depth running cq_head cq_tail cq_depth sidecar_sleeps "
            "client_sleeps oldest_seconds instance",
            decode_rings)},
    {"dump", "the entries of the rings, decoded",
     ACTION("client position id op keys lease age_seconds state count outcome", decode_entries)},
    {"estimate", "the hit ratio with half, twice and four times the RAM and the SSD",
     ACTION(.may_take_long = true, .show = estimate_show)},
    {"record", "write a trace of keyed hashes, for kvring-bench size", ACTION(.run = record_run),
     "[FILE]", 0, 1},
    {"follow", "list a namespace's blocks, and then each that comes to or leaves a tier",
     ACTION(.run = follow_run), "NAMESPACE", 1, 1},
    {"ssd", "each SSD ring: its mode, head, tail, generations and faults",
     ACTION("ring state share io direct registered_bytes size_bytes head tail generations "
            "late_completions_discarded checksum_failures read_errors write_errors path problem"),
     .heading = "With the admin socket"},
    {"gpus", "the copy method of each GPU and layout, and the rates that chose it",
     ACTION("uuid piece_bytes clients op method chosen_by batch_bytes_a_second 2d_bytes_a_second "
            "plain_bytes_a_second calls pieces fallback_pieces no_batch_because")},
    {"peers", "the hosts that this one fetches from, and those that fetch from it",
     ACTION("address role state transport encryption streams ram_blocks ssd_blocks moved_bytes "
            "missing_blocks late_blocks lost_pins failures note")},
    {"flush", "wait until the SSD and the directory have caught up", ACTION(.may_take_long = true)},
    {"evict", "flush, then empty the RAM and keep the SSD", ACTION(.may_take_long = true)},
    {"drain", "write what only RAM holds to the SSD, or hand the blocks to peers",
     ACTION(.run = drain_run)},
    {"drop", "remove a namespace's blocks from this host for good", ACTION(.may_take_long = true),
     "NAMESPACE", 1, 1},
    {"erase", "remove those blocks from every host for good, and say who has confirmed",
     ACTION(.run = erase_run), "namespace ID | tenant NAME | tag TAG [TENANT]", 2, 3},
    {"erasures", "the latest erasures, or which hosts have confirmed one",
     ACTION(.run = erasures_run), "[ID]", 0, 1},
    {"forget", "stop waiting for the confirmations of a host that is gone for good", ACTION(0),
     "HOST", 1, 1},
    {0},
};

static int ask_and_show(const struct command_spec *command, const struct settings *settings,
                        struct error *error)
{
    const struct action *action = command->action;
    json_t *answer = NULL;
    int64_t timeout_ns = ANSWER_NS + (action->may_take_long ? COMMAND_WORK_NS : 0);
    int code = action->decoder ? sidecar_decode(settings, action->decoder, &answer, error)
                               : sidecar_ask(settings, command->name, settings->argument,
                                             timeout_ns, &answer, error);
    if (code == 0 && settings->as_json)
        show_json(answer);
    else if (code == 0 && action->columns)
        show_table(answer, action->columns);
    else if (code == 0)
        (action->show ? action->show : show_fields)(answer);
    json_decref(answer);
    return code;
}

/* `argv` has room for the program's name and for `flag` before kvringd's options. */
static int become_kvringd(char **argv, const char *flag)
{
    struct endpoint_path path = kvringd_path();
    argv[0] = path.text;
    argv[1] = (char *)flag;
    execvp(path.text, argv);
    perror("ipcctl: doctor needs kvringd, beside ipcctl or on the PATH");
    return EXIT_FAILURE;
}

/* The checks are kvringd's, so that they use its options and its code. */
static int become_doctor(char **argv)
{
    static char json[] = "--log-format=json";
    for (char **argument = argv; *argument; argument++)
        *argument = strcmp(*argument, "--json") == 0 ? json : *argument;
    return become_kvringd(argv, "--doctor");
}

/* Of a line that a shell asks about: where the word before kvringd's options stands, or 0. */
static int find_kvringd_options(int argc, char **argv)
{
    bool is_report = false;
    for (int i = 2; i < argc - 1 && strcmp(argv[1], COMPLETION_QUESTION) == 0; i++) {
        is_report |= strcmp(argv[i], "report") == 0;
        if (strcmp(argv[i], is_report ? "--" : "doctor") == 0)
            return i;
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "doctor") == 0)
        return become_doctor(argv);
    int before = find_kvringd_options(argc, argv);
    if (before)
        return become_kvringd(argv + before - 1, COMPLETION_QUESTION);
    struct settings settings = {0};
    const struct option_spec options[] = {
        {"socket", OPTION_TEXT, &settings.socket, "PATH", NULL,
         "The sidecar's socket, if not the default. Its default admin socket is tried first."},
        {"admin-socket", OPTION_TEXT, &settings.admin_socket, "PATH", NULL,
         "The admin socket, if kvringd was given one. It wins over --socket."},
        {"json", OPTION_SWITCH, &settings.as_json, NULL, "off",
         "Print JSON, which has every field."},
        {"client", OPTION_COUNT, &settings.client, "N", "0", "only this client.",
         .commands = "rings, dump, trace"},
        {"last", OPTION_COUNT, &settings.last, "N", "16",
         "answered entries to show of each client.", 0, IPC_RING_SLOTS, .commands = "dump"},
        {"count", OPTION_COUNT, &settings.count, "N", "0",
         "stop after so many samples, operations, lookups or events. 0 "
         "goes on.",
         .commands = "top, trace, record, follow"},
        {"snapshot", OPTION_SWITCH, &settings.stops_when_synced, NULL, "off",
         "stop once every block has been listed.", .commands = "follow"},
        {"annexes", OPTION_SWITCH, &settings.shows_annexes, NULL, "off",
         "also print each annex, in hexadecimal. An annex may hold the prompt.",
         .commands = "follow"},
        {"duration", OPTION_DURATION, &settings.duration_ns, "TIME", NULL,
         "stop after so long. Default: at SIGINT or SIGTERM.", MILLISECOND, .commands = "record"},
        {"interval", OPTION_DURATION, &settings.interval_ns, "TIME", "1s",
         "the time between samples, or between lines of progress.", 10 * MILLISECOND, 60 * MINUTE,
         .commands = "top, drain"},
        {"slower-than", OPTION_DURATION, &settings.slower_than_ns, "TIME", "0",
         "only operations that took longer.", .commands = "trace"},
        {"checks", OPTION_SWITCH, &settings.runs_checks, NULL, "on",
         "also run doctor's checks, which for a moment take memory on each GPU.",
         .commands = "report"},
        {"to", OPTION_LIST, &settings.to, "ssd|peers|HOST:PORT,...", NULL,
         "where the blocks go. The default is the SSD if there is one.", .commands = "drain"},
        {"limit", OPTION_SIZE, &settings.limit_bytes, "SIZE", NULL,
         "only so much, of the most valuable blocks.", 4 * KIB, .commands = "drain"},
        {"local", OPTION_SWITCH, &settings.is_local, NULL, "off", "on this host alone.",
         .commands = "erase"},
        {"overwrite", OPTION_SWITCH, &settings.overwrites, NULL, "off",
         "also overwrite the bytes, in RAM and on the disks.", .commands = "erase"},
        {"force", OPTION_SWITCH, &settings.is_forced, NULL, "off",
         "for a tenant that this host does not know.", .commands = "erase"},
        {"wait", OPTION_DURATION, &settings.timeout_ns, "TIME", "2m",
         "how long to wait for confirmations. The work goes on after that.", MILLISECOND,
         24 * 60 * MINUTE, .commands = "erase, erasures"},
        {0},
    };
    const struct program program = {
        .name = "ipcctl",
        .usage = "COMMAND [OPTION]...\nLooks into a live kvring sidecar. A tenant's socket shows "
                 "only what is that tenant's.",
        .options = options,
        .commands = commands,
        .command_noun = "command",
    };
    unsigned words = options_parse(&program, argc, argv);
    const struct command_spec *command = options_command(&program, words, argv);
    const struct action *action = command->action;
    if (!action)
        options_refuse(&program, "write it as: ipcctl doctor [OPTION]...");
    settings.argument = words > 1 ? argv[1] : "";
    settings.words = argv + 1;
    settings.word_count = words - 1;

    struct error error;
    int code =
        action->run ? action->run(&settings, &error) : ask_and_show(command, &settings, &error);
    if (code != 0) {
        text_make_printable(error.text);
        fprintf(stderr, "ipcctl: %s\n", error.text);
    }
    return code ? EXIT_FAILURE : EXIT_SUCCESS;
}
