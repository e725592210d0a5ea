/*
 * The list of erasures and the hosts' reports. Their keys share a slot and each call is one script,
 * so a replica that lags has an earlier state of them all, and never a mix.
 */
#pragma once

#include "meta/erasures.h"
#include "meta/valkey/shards.h"

int valkey_check_in(struct shards *shards, const struct check_in *check_in, struct list_news *news,
                    int64_t deadline_ns, struct error *error);

/* Appends each as a `struct host_report`, perhaps more than once. */
int valkey_list_reports(struct shards *shards, struct list_place place, struct list_state *state,
                        struct writer *reports, int64_t deadline_ns, struct error *error);
