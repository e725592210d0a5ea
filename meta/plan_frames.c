#include "meta/plan_frames.h"

#include <errno.h>

#include "meta/choices.h"

void plan_frames_ask(struct wire *wire, const struct plan_question *question)
{
    struct writer *out = wire_begin(wire, FRAME_PLAN);
    if (!question) {
        write_bytes(out, &(struct question_header){0}, sizeof(struct question_header));
        wire_end(wire);
        return;
    }
    struct question_header header = {{*question->id, question->group, question->key_count},
                                     question->tiers,
                                     question->with_gaps,
                                     (uint16_t)question->excluded_count};
    write_bytes(out, &header, sizeof header);
    write_bytes(out, question->keys, question->key_count * sizeof *question->keys);
    write_bytes(out, question->held, question->key_count);
    for (uint32_t i = 0; i < question->excluded_count; i++)
        write_text(out, question->excluded[i].text);
    wire_end(wire);
}

static int read_plan(struct reader *answer, uint64_t features, struct plan *plan,
                     struct error *error)
{
    struct plan_header header;
    read_bytes(answer, &header, sizeof header);
    if (header.owner_count > PLAN_OWNERS || header.leg_count > PLAN_KEYS)
        return FAIL(error, EPROTO, "it sent a plan with %u owners and %u legs", header.owner_count,
                    header.leg_count);
    plan->key_count = header.key_count;
    plan->owner_count = header.owner_count;
    plan->leg_count = header.leg_count;
    for (uint32_t i = 0; i < header.owner_count; i++)
        read_address(answer, &plan->owners[i]);
    read_bytes(answer, plan->legs, header.leg_count * sizeof *plan->legs);
    choices_read(answer, plan, features);
    return wire_check_end(answer, "a plan", error);
}

int plan_frames_receive(struct wire *wire, const struct plan_question *question, struct plan *plan,
                        int64_t deadline_ns, struct error *error)
{
    struct reader answer;
    int code = wire_expect(wire, FRAME_PLAN, &answer, MAX_ANSWER_BYTES, deadline_ns, error);
    if (code != 0 || !question)
        return code;
    code = read_plan(&answer, wire->agreement.features, plan, error);
    return code ? code : directory_check_plan(question, plan, error);
}
