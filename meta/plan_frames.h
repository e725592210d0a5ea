/*
 * A question and its plan on a wire to kvring-meta, for whoever waits for the answer in its own
 * way. Several questions may be on their way: the plans come in their order. For the wire's thread.
 */
#pragma once

#include "base/net/wire.h"
#include "meta/plan.h"

/* Queues it. Without a question, an empty one is asked, which only shows that the server answers.
 */
void plan_frames_ask(struct wire *wire, const struct plan_question *question);

/*
 * Takes the oldest answer, and checks that it fits the question. Without a question it is passed
 * over. After -ETIMEDOUT the call can be made again; after any other error, close the wire.
 */
int plan_frames_receive(struct wire *wire, const struct plan_question *question, struct plan *plan,
                        int64_t deadline_ns, struct error *error);
