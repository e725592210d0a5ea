#include "sidecar/ssd/summary.h"

#define EXTENT_PAGES (SSD_EXTENT_BYTES / PAGE_BYTES)

static size_t space_offset(uint32_t number)
{
    return sizeof(struct summary) - (number + 1) * sizeof(struct summary_space);
}

static size_t v1_entry_offset(uint32_t i)
{
    return V1_ENTRIES_OFFSET + i * sizeof(struct v1_summary_entry);
}

static bool fit_together(uint64_t count, uint64_t space_count)
{
    return count <= SUMMARY_ENTRIES &&
           count * sizeof(struct summary_entry) + space_count * sizeof(struct summary_space) <=
               sizeof(struct summary) - offsetof(struct summary, entries);
}

bool summary_is_sound(const struct summary *summary, uint64_t seed)
{
    return summary->count > 0 && summary->extent < MAX_EXTENTS &&
           (summary->version == 0 || summary->version == SSD_VERSION) &&
           fit_together(summary->count, summary->version ? summary->space_count : 0) &&
           format_is_intact(summary, sizeof *summary, seed);
}

static bool was_dropped(const struct v1_drops *drops, const struct v1_summary_entry *entry)
{
    for (uint32_t i = 0; i < drops->tombstone_count; i++) {
        if (entry->era < drops->tombstones[i].era &&
            namespace_id_equal(&drops->tombstones[i].id, &entry->id))
            return true;
    }
    return entry->era < drops->first_era;
}

static bool read_v1(const struct summary *summary, uint32_t i, const struct ssd_ring_file *file,
                    struct listing *listing)
{
    struct v1_summary_entry old;
    memcpy(&old, (const char *)summary + v1_entry_offset(i), sizeof old);
    *listing = (struct listing){
        .space.id = old.id,
        .entry = {.key = old.key,
                  .stamp.saved_ms = file->head.migrated_ms,
                  .pages = old.pages,
                  .page = (uint8_t)old.page,
                  .group = (uint8_t)old.group},
        .is_dropped = was_dropped(&file->v1_drops, &old),
    };
    return old.pages > 0 && old.page < EXTENT_PAGES && old.group < MAX_GROUPS;
}

bool summary_read(const struct summary *summary, uint32_t i, const struct ssd_ring_file *file,
                  struct listing *listing)
{
    if (summary->version == 0)
        return read_v1(summary, i, file, listing);
    const struct summary_entry *entry = &summary->entries[i];
    if (entry->pages == 0 || entry->page >= EXTENT_PAGES || entry->group >= MAX_GROUPS ||
        entry->annex_pages > record_annex_pages(MAX_ANNEX_BYTES) ||
        entry->space >= summary->space_count || (uint64_t)entry->stamp.saved_ms >= INT64_MAX / 2)
        return false;
    *listing = (struct listing){.entry = *entry};
    memcpy(&listing->space, (const char *)summary + space_offset(entry->space),
           sizeof listing->space - 1); /* the tenant stays terminated */
    return true;
}

void summary_init(struct summary *summary, uint64_t extent)
{
    *summary = (struct summary){.extent = extent, .version = SSD_VERSION};
}

static uint32_t find_space(const struct summary *summary, const struct summary_space *space)
{
    uint32_t number = 0;
    while (number < summary->space_count &&
           memcmp((const char *)summary + space_offset(number), space, sizeof *space) != 0)
        number++;
    return number;
}

bool summary_has_room(const struct summary *summary, const struct summary_space *space)
{
    return summary->version == SSD_VERSION &&
           fit_together(summary->count + 1,
                        MAX(summary->space_count, find_space(summary, space) + 1));
}

struct summary_entry *summary_add(struct summary *summary, const struct listing *listing)
{
    uint32_t number = find_space(summary, &listing->space);
    if (number == summary->space_count)
        memcpy((char *)summary + space_offset(summary->space_count++), &listing->space,
               sizeof listing->space);
    struct summary_entry *entry = &summary->entries[summary->count++];
    *entry = listing->entry;
    entry->space = (uint8_t)number;
    return entry;
}

static bool rebuild(struct summary *summary, uint64_t kept, const struct ssd_ring_file *file)
{
    struct summary fresh;
    summary_init(&fresh, summary->extent);
    for (uint32_t i = 0; i < summary->count; i++) {
        struct listing listing;
        if (!(kept >> i & 1) || !summary_read(summary, i, file, &listing) || listing.is_dropped)
            continue;
        if (!summary_has_room(&fresh, &listing.space))
            return false;
        summary_add(&fresh, &listing);
    }
    *summary = fresh;
    return true;
}

void summary_keep(struct summary *summary, uint64_t kept, const struct ssd_ring_file *file)
{
    if (rebuild(summary, kept, file))
        return;
    /* Only one of version 1 can have more namespaces than fit. */
    for (uint32_t i = 0; i < summary->count; i++) {
        if (!(kept >> i & 1))
            memset((char *)summary + v1_entry_offset(i), 0, sizeof(struct v1_summary_entry));
    }
}
