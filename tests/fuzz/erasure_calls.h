/* The calls about hosts and erasures, for the fuzzers of both kinds of directory. */
#pragma once

#include <stdlib.h>

#include "meta/back_end.h"
#include "tests/fuzz/fuzz.h"

/* True if each was answered. */
static inline bool fuzz_follow_erasures(struct directory *directory, int64_t deadline_ns)
{
    static const struct check_in check_in = {
        .report = {{"host:1"}, {"host:1"}, HOST_IS_CAUGHT_UP, .failed = 1, .problem = "no disk"},
        .count = 2,
        .erasures = {{{1}}, {{2}}},
    };
    static struct list_news news;
    struct directory_host *hosts = NULL;
    struct host_report *reports = NULL;
    uint32_t host_count = 0, report_count = 0;
    struct error error;
    bool failed = directory_list_hosts(directory, &hosts, &host_count, deadline_ns, &error) ||
                  directory_check_in(directory, &check_in, &news, deadline_ns, &error) ||
                  directory_list_reports(directory, news.place, &(struct list_state){0}, &reports,
                                         &report_count, deadline_ns, &error);
    MUST(failed || (news.count <= DIRECTORY_ERASURES && news.place.count == news.count));
    for (uint32_t i = 0; i < host_count; i++)
        MUST(owner_is_valid(hosts[i].address.text));
    for (uint32_t i = 0; i < report_count; i++) {
        MUST(strlen(reports[i].problem) < sizeof reports[i].problem);
        MUST(i == 0 || strcmp(reports[i - 1].name.text, reports[i].name.text) < 0);
    }
    free(hosts);
    free(reports);
    return !failed;
}
