/* What a feed asks of the control thread, in steps of a few microseconds. */
#include "sidecar/subscribe/state.h"

#define SIGHTED_PER_STEP 8U
#define LISTED_PER_STEP 32U

struct question {
    struct feed *feed;
    struct sighting *sightings;
    uint32_t count, done;
    bool has_more;
};

static void ask(struct feed *feed, control_step *step, void *argument)
{
    feed->config.call(feed->config.context, step, argument);
}

static bool begin_watching(void *argument)
{
    struct feed *feed = argument;
    store_watch(feed->config.store, &feed->watcher);
    return false;
}

static bool end_watching(void *argument)
{
    struct feed *feed = argument;
    store_unwatch(feed->config.store, &feed->watcher);
    return false;
}

void feed_watch(struct feed *feed, bool watches)
{
    ask(feed, watches ? begin_watching : end_watching, feed);
}

static bool sight_some(void *argument)
{
    struct question *question = argument;
    uint32_t count = MIN(question->count - question->done, SIGHTED_PER_STEP);
    store_sight(question->feed->config.store, &question->feed->watcher,
                question->sightings + question->done, count);
    question->done += count;
    return question->done < question->count;
}

void feed_sight(struct feed *feed, struct sighting *sightings, uint32_t count)
{
    if (count > 0)
        ask(feed, sight_some, &(struct question){feed, sightings, count});
}

static bool list_some(void *argument)
{
    struct question *question = argument;
    struct feed *feed = question->feed;
    question->has_more = store_list_watched(feed->config.store, &feed->watcher, &feed->next_slot,
                                            question->sightings, &question->count,
                                            MIN(question->count + LISTED_PER_STEP, FEED_BATCH));
    return question->has_more && question->count < FEED_BATCH && ++question->done < FEED_BATCH;
}

bool feed_list_ram(struct feed *feed, struct sighting *sightings, uint32_t *count)
{
    struct question question = {feed, sightings};
    ask(feed, list_some, &question);
    *count = question.count;
    return question.has_more;
}
