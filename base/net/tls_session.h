/* What tls.c, which begins sessions, shares with tls_session.c, which runs them. */
#pragma once

#include <openssl/ssl.h>

#include "base/net/tls.h"

struct tls_session {
    SSL *ssl;
    bool is_open, has_failed, wants_output;
    bool has_key;
    uint8_t key[TLS_KEY_BYTES];
    uint32_t records_left; /* before the sending key is changed */
};

/* RFC 8446 allows one key of AES-GCM about 24 million records. A busy link sends that in minutes.
 */
#define RECORDS_PER_KEY (1U << 22)

/* Why OpenSSL's last call on this thread failed, as static text. It empties the thread's errors. */
const char *tls_take_reason(void);
