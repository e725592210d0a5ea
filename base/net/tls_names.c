#include "base/net/tls_names.h"

#include <openssl/x509v3.h>

#include "base/net/tls_session.h"

#define NOT_AN_ADDRESS (-2)

bool tls_is_made_out_to(const struct tls_session *session, const char *name)
{
    X509 *certificate = SSL_get0_peer_certificate(session->ssl);
    if (!certificate)
        return false;
    int verdict = X509_check_ip_asc(certificate, name, 0);
    return (verdict == NOT_AN_ADDRESS ? X509_check_host(certificate, name, 0, 0, NULL) : verdict) ==
           1;
}
