/*
 * What a program proves to the rest of its cluster, and what it demands of it. The main thread
 * opens and closes them. In between any thread may use them, or a copy of the struct.
 */
#pragma once

#include "base/net/secret.h"
#include "base/net/tls.h"

#define ENCRYPTION_NAMES "preferred|required|off"

enum encryption {
    ENCRYPTION_PREFERRED,
    ENCRYPTION_REQUIRED,
    ENCRYPTION_OFF,
};

struct credentials_config {
    const char *secret_file;
    unsigned encryption;
    struct tls_files certificates;
    const char *certificate_name;
};

// clang-format off
#define CREDENTIALS_OPTIONS(config)                                                                \
    {"secret-file", OPTION_TEXT, &(config).secret_file, "PATH", NULL,                              \
     "The secret that sidecars and kvring-meta prove to each other, and encrypt with."},           \
    {"encryption", OPTION_CHOICE, &(config).encryption, ENCRYPTION_NAMES, "preferred",             \
     "TLS between hosts. preferred warns of a host that cannot encrypt. required refuses it, "     \
     "and RDMA too."},                                                                             \
    {"tls-cert", OPTION_TEXT, &(config).certificates.certificate, "PATH", NULL,                    \
     "This host's certificate. It, its key and the authority are read again when they change."},   \
    {"tls-key", OPTION_TEXT, &(config).certificates.key, "PATH", NULL,                             \
     "The private key of --tls-cert."},                                                            \
    {"tls-ca", OPTION_TEXT, &(config).certificates.authority, "PATH", NULL,                        \
     "The authorities that sign the other hosts' certificates."},                                  \
    {"tls-name", OPTION_TEXT, &(config).certificate_name, "NAME", NULL,                            \
     "A name that every host's certificate must have, if --tls-ca signs for others too."}
// clang-format on

/* Zeroed, they prove nothing and encrypt nothing. */
struct credentials {
    struct secret secret;
    struct tls *tls; /* NULL if it cannot encrypt */
    bool has_certificate;
    bool needs_encryption; /* by the flag, or since nothing else tells who the other side is */
    bool refuses_rdma;
    const char *certificate_name;
};

int credentials_open(struct credentials *credentials, const struct credentials_config *config,
                     struct error *error);
void credentials_close(struct credentials *credentials);

static inline bool credentials_keep_strangers_out(const struct credentials *credentials)
{
    return credentials->secret.present || credentials->has_certificate;
}
