/* The words for what the store has to tell an operator. */
#include <inttypes.h>

#include "base/log.h"
#include "base/units.h"
#include "sidecar/pool/pool.h"

void pool_log_notice(const struct store_notice *notice)
{
    const struct namespace_record *record = notice->record;
    char model[LABEL_VALUE_BYTES + 1];
    if (!record || !label_find_model(record->label, model))
        strcpy(model, "?");
    const char *tenant = record ? record->tenant : "";
    switch (notice->kind) {
    case NOTICE_OVERSIZED:
        log_write(LOG_WARNING, tenant,
                  "a block of model '%s' takes %s, and tenant '%s' has %s of the pool, so none is "
                  "saved; raise %s, or make the engine's blocks smaller",
                  model, units_format_size(notice->amount * PAGE_BYTES).text, tenant,
                  units_format_size(notice->limit * PAGE_BYTES).text,
                  notice->has_quota ? "its quota in --tenant" : "--pool-size");
        break;
    case NOTICE_DISPLACED:
        log_write(LOG_WARNING, tenant,
                  "tenant '%s' may have %" PRIu64 " namespaces in RAM, so an idle one of model "
                  "'%s' with %" PRIu64 " blocks makes way for a new one. If a factor changes at "
                  "every start, leave it out; ipcctl namespaces lists them",
                  tenant, notice->limit, model, notice->amount);
        break;
    case NOTICE_DAMAGED:
        log_warning("a block of model '%s' in the pool file failed its checksum, and is a miss. "
                    "Keep other programs away from the file, and check the host's memory",
                    model);
        break;
    case NOTICE_VERIFIED:
        log_info("the pool file is verified: %" PRIu64 " blocks passed, and %" PRIu64 " did not",
                 notice->amount, notice->limit);
    }
}
