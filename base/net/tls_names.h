/* For a dialler that accepts any of several names. The session's own thread calls it. */
#pragma once

#include "base/net/tls.h"

/* After the handshake: whether the other side's certificate has this host name or address. */
bool tls_is_made_out_to(const struct tls_session *session, const char *name);
