/* What a client says of a conversation. */
#include "sidecar/store/policy/state.h"

bool policy_hint_conversation(struct policy *policy, struct hinted *hinted, int *budget)
{
    (void)policy, (void)hinted;
    --*budget;
    return true;
}
