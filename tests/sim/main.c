#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/options.h"
#include "tests/sim/sim.h"

#define LEAST_EVENTS_A_SECOND 100

/* NOLINTBEGIN(bugprone-signal-handler,cert-sig30-c): the process ends here anyway */
static void report_signal(int number)
{
    rule_broken("progress", number == SIGALRM ? "an event never ends" : "the process crashed");
}
/* NOLINTEND(bugprone-signal-handler,cert-sig30-c) */

int main(int argc, char **argv)
{
    uint64_t first_seed, seed_count, event_limit, events = 0, digest = 0;
    const struct option_spec options[] = {
        {"seed", OPTION_COUNT, &first_seed, "N", "1", "The first seed."},
        {"seeds", OPTION_COUNT, &seed_count, "N", "100", "How many seeds, counting up.", 1},
        {"events", OPTION_COUNT, &event_limit, "N", "10000",
         "For each seed, before it comes to rest.", 100},
        {"verbose", OPTION_SWITCH, &world.is_verbose, NULL, "off", "Show what the real parts log."},
        {0},
    };
    options_parse(&(struct program){"sim", "[OPTION]...\nSimulates a failing cluster.", options},
                  argc, argv);
    signal(SIGALRM, report_signal);
    signal(SIGABRT, report_signal);
#ifndef __SANITIZE_ADDRESS__ /* which says more */
    signal(SIGSEGV, report_signal);
#endif
    generations_register_thread();
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; seed++) {
        alarm((unsigned)MIN(60 + event_limit / LEAST_EVENTS_A_SECOND, INT_MAX));
        world_run(seed, event_limit);
        events += world.events;
        digest = mix64(digest ^ world.digest);
    }
    generations_unregister_thread();
    printf("events %" PRIu64 "\ndigest %" PRIu64 "\n", events, digest);
#define X(name) printf(#name " %" PRIu64 "\n", counts.name);
    SIM_COUNTS(X)
#undef X
    return 0;
}
