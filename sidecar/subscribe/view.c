/* What the reader has been told, and the events that change that. */
#include "sidecar/subscribe/state.h"

void feed_emit(struct feed *feed, struct block_event event, const void *annex)
{
    write_bytes(feed->events, &event, sizeof event);
    if (event.annex_bytes)
        write_bytes(feed->events, annex, event.annex_bytes);
    feed->event_count++;
}

static uint8_t bits_of(const struct feed *feed, const struct sighting *sighting)
{
    unsigned annexed = feed->config.wants_annexes ? sighting->annexed_tiers : 0;
    return (uint8_t)(sighting->tiers | annexed << ANNEXED_SHIFT);
}

static uint8_t tier_bits(unsigned tier)
{
    return (uint8_t)(tier | tier << ANNEXED_SHIFT);
}

uint8_t view_news(const struct feed *feed, const struct sighting *sighting)
{
    const struct ref_entry *told = ref_table_find(&feed->view, sighting->ref);
    unsigned news = bits_of(feed, sighting) & ~(told ? told->bits : 0U);
    return (news | news >> ANNEXED_SHIFT) & ANY_TIER;
}

void view_store(struct feed *feed, const struct sighting *sighting, uint8_t tier, struct key parent,
                struct annex annex)
{
    struct ref_entry *told = ref_table_find_or_add(&feed->view, sighting->ref);
    if (!told) {
        feed->has_failed = true;
        return;
    }
    told->bits |= bits_of(feed, sighting) & tier_bits(tier);
    feed_emit(feed,
              (struct block_event){EVENT_STORED, tier, told->group, annex.bytes, told->key, parent},
              annex.data);
}

void view_remove(struct feed *feed, const struct sighting *sighting)
{
    struct ref_entry *told = ref_table_find(&feed->view, sighting->ref);
    if (!told)
        return;
    for (uint8_t tier = IN_RAM; tier <= ON_SSD; tier++) {
        if (!(told->bits & tier) || sighting->tiers & tier)
            continue;
        told->bits &= (uint8_t)~tier_bits(tier);
        feed_emit(feed, (struct block_event){EVENT_REMOVED, tier, told->group, .key = told->key},
                  NULL);
    }
    if (!told->bits)
        ref_table_remove(&feed->view, told);
}
