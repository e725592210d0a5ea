#include "base/net/credentials.h"

#include <errno.h>

static int check_config(const struct credentials_config *config, bool has_certificate,
                        struct error *error)
{
    const struct tls_files *files = &config->certificates;
    if (has_certificate && !(files->certificate && files->key && files->authority))
        return FAIL(error, EINVAL,
                    "%s is missing; certificates need --tls-cert, --tls-key and "
                    "--tls-ca",
                    !files->certificate ? "--tls-cert"
                    : !files->key       ? "--tls-key"
                                        : "--tls-ca");
    if (has_certificate && config->encryption == ENCRYPTION_OFF)
        return FAIL(error, EINVAL, "--encryption off would leave --tls-cert unused; give only one");
    if (config->encryption == ENCRYPTION_REQUIRED && !has_certificate && !config->secret_file)
        return FAIL(error, EINVAL, "--encryption required needs --secret-file or --tls-cert");
    return 0;
}

int credentials_open(struct credentials *credentials, const struct credentials_config *config,
                     struct error *error)
{
    const struct tls_files *files = &config->certificates;
    bool has_certificate =
        files->certificate || files->key || files->authority || config->certificate_name;
    bool is_required = config->encryption == ENCRYPTION_REQUIRED;
    *credentials = (struct credentials){
        .has_certificate = has_certificate,
        .needs_encryption = is_required || (has_certificate && !config->secret_file),
        .refuses_rdma = is_required,
        .certificate_name = config->certificate_name,
    };
    int code = check_config(config, has_certificate, error);
    if (code != 0 || (code = secret_read(&credentials->secret, config->secret_file, error)) != 0 ||
        config->encryption == ENCRYPTION_OFF || !credentials_keep_strangers_out(credentials))
        return code;
    return tls_open(&credentials->tls, TLS_FOR_CLUSTER, has_certificate ? files : NULL, error);
}

void credentials_close(struct credentials *credentials)
{
    tls_close(credentials->tls);
    credentials->tls = NULL;
}
