/* Lists the owners whose epochs are alive. Release 0.1 signs no list, so their keys are scanned. */
#pragma once

#include "meta/valkey/shards.h"

/* Appends each as a `struct directory_host`, perhaps more than once. */
int valkey_list_owners(struct shards *shards, struct writer *hosts, int64_t deadline_ns,
                       struct error *error);
