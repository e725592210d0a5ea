#include "base/negotiation.h"

#include <errno.h>
#include <stdio.h>

#include "base/util.h"

struct range_text {
    char text[sizeof "versions 4294967295 to 4294967295"];
};

static struct range_text describe(struct protocol_support support)
{
    struct range_text range;
    if (support.min_version == support.max_version)
        snprintf(range.text, sizeof range.text, "version %u", support.min_version);
    else
        snprintf(range.text, sizeof range.text, "versions %u to %u", support.min_version,
                 support.max_version);
    return range;
}

int negotiate(const char *protocol, struct protocol_support ours, struct protocol_support theirs,
              struct protocol_agreement *agreement, struct error *error)
{
    uint32_t version = MIN(ours.max_version, theirs.max_version);
    if (version < MAX(ours.min_version, theirs.min_version))
        return FAIL(error, EPROTONOSUPPORT,
                    "%s of the %s protocol met %s; upgrade the kvring program with the lower one",
                    describe(theirs).text, protocol, describe(ours).text);
    *agreement = (struct protocol_agreement){version, ours.features & theirs.features};
    return 0;
}
