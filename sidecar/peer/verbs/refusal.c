/* The cards of a host that must encrypt all that it sends, which no RDMA read is. */
#include <errno.h>
#include <strings.h>

#include "base/units.h"
#include "sidecar/peer/verbs/nics.h"

#define REASON "--encryption required refuses RDMA, whose reads are not encrypted"

int nics_open_without_rdma(struct nics **nics, const struct nic_config *config, struct error *error)
{
    *nics = NULL;
    for (unsigned i = 0; i < config->names.count; i++) {
        struct units_text name = units_trim(config->names.items[i]);
        if (strcasecmp(name.text, "auto") != 0 && strcasecmp(name.text, "none") != 0)
            return FAIL(error, EINVAL, "--nics '%s': " REASON "; leave one of the two flags out",
                        name.text);
    }
    struct nic_config none = *config;
    none.names = (struct option_list){{"none"}, 1};
    int code = nics_open(nics, &none, error);
    if (code == 0)
        error_set(&(*nics)->why_none, REASON);
    return code;
}
