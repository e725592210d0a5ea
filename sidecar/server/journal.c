#include "sidecar/server/journal.h"

#include <stdlib.h>

#include "base/clock.h"
#include "sidecar/server/tenants.h"

#define FOLLOWED_NS (10 * SECOND) /* after each reading */

static const struct journal_entry *entry_at(const struct journal *journal, uint64_t position)
{
    return &journal->entries[position % JOURNAL_ENTRIES];
}

void journal_add(struct journal *journal, const struct journal_entry *entry)
{
    journal->entries[journal->written++ % JOURNAL_ENTRIES] = *entry;
}

/* Readers keep their place by time, since a position would tell a tenant how busy others are. */
bool journal_read(struct journal *journal, struct journal_reading *reading)
{
    if (!journal->entries &&
        !(journal->entries = calloc(JOURNAL_ENTRIES, sizeof *journal->entries)))
        return false;
    int64_t now_ns = clock_now_ns();
    uint64_t oldest = journal->written - MIN(journal->written, JOURNAL_ENTRIES);
    uint64_t at = journal->written;
    while (reading->after_ns && at > oldest &&
           entry_at(journal, at - 1)->ended_ns > reading->after_ns)
        at--;
    reading->has_gap = reading->after_ns &&
                       (!journal_is_followed(journal, now_ns) || (at == oldest && oldest > 0));
    for (reading->count = 0; at < journal->written; at++) {
        if (tenant_may_see(reading->viewer, entry_at(journal, at)->tenant))
            reading->entries[reading->count++] = *entry_at(journal, at);
    }
    reading->after_ns = now_ns;
    journal->followed_until_ns = now_ns + FOLLOWED_NS;
    return true;
}

void journal_free(struct journal *journal)
{
    free(journal->entries);
    journal->entries = NULL;
}
