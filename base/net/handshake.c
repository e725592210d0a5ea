#include "base/net/handshake.h"

#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "base/log.h"
#include "base/net/address.h"
#include "base/util.h"

#define MAGIC 0x6372766bU /* "kvrc" */
#define MAX_HELLO_BYTES 1024

#define SUPPORT_MARK "versions"

#define ANY_TLS (CLUSTER_TLS_BY_SECRET | CLUSTER_TLS_BY_CERTIFICATE)

/* A proof covers who gives it, both hellos and the session, so it is of no use anywhere else. */
struct transcript {
    uint32_t prover;
    struct hello hellos[2];
    uint8_t binding[TLS_KEY_BYTES]; /* left out without TLS */
};

_Static_assert(offsetof(struct transcript, binding) == 100, "release 0.1 signs these bytes");

static const char *service_name(uint32_t service)
{
    return service == SERVICE_PEER ? "a sidecar" : "kvring-meta";
}

static struct protocol_support support_of(const struct hello *hello)
{
    if (memcmp(hello->mark, SUPPORT_MARK, sizeof hello->mark) != 0)
        return support_of_version(hello->min_version);
    return (struct protocol_support){hello->min_version,
                                     MAX(hello->min_version, hello->max_version), hello->features};
}

static int check_hello(const struct hello *ours, const struct hello *theirs,
                       enum connection_side side, struct error *error)
{
    if (theirs->service != ours->service)
        return FAIL(error, EPROTO, "%s was expected at the address of %s",
                    service_name((side == DIALLER ? ours : theirs)->service),
                    service_name((side == DIALLER ? theirs : ours)->service));
    if (theirs->has_secret != ours->has_secret)
        return FAIL(error, EACCES, "only %s has a secret; give both the same --secret-file",
                    ours->has_secret ? "this side" : "the other side");
    return 0;
}

void handshake_begin(struct handshake *handshake, struct wire *wire, enum connection_side side,
                     enum service service, const struct credentials *credentials)
{
    *handshake = (struct handshake){credentials, side};
    struct hello *ours = &handshake->hellos[side];
    *ours = (struct hello){
        .magic = MAGIC,
        .min_version = MIN_CLUSTER_VERSION,
        .service = service,
        .has_secret = credentials->secret.present,
        .max_version = MAX_CLUSTER_VERSION,
        .features = CLUSTER_FEATURES,
    };
    if (credentials->tls && credentials->secret.present)
        ours->features |= CLUSTER_TLS_BY_SECRET;
    if (credentials->has_certificate)
        ours->features |= CLUSTER_TLS_BY_CERTIFICATE;
    memcpy(ours->mark, SUPPORT_MARK, sizeof ours->mark);
    randombytes_buf(ours->challenge, sizeof ours->challenge);
    write_bytes(wire_begin(wire, FRAME_HELLO), ours, sizeof *ours);
    wire_end(wire);
    wire->reads_exactly = true;
}

static int take_hello(struct handshake *handshake, struct wire *wire, int64_t deadline_ns,
                      struct error *error)
{
    enum connection_side side = handshake->side;
    const struct hello *ours = &handshake->hellos[side];
    struct hello *theirs = &handshake->hellos[!side];
    struct reader body = {0};
    int code = wire_expect(wire, FRAME_HELLO, &body, MAX_HELLO_BYTES, deadline_ns, error);
    if (code != 0 && code != -EPROTO)
        return code;
    theirs->magic = read_u32(&body);
    theirs->min_version = read_u32(&body);
    if (theirs->magic != MAGIC)
        return FAIL(error, EPROTO, "it does not speak kvring's cluster protocol");
    theirs->service = read_u32(&body);
    theirs->has_secret = read_u32(&body);
    read_bytes(&body, theirs->mark, sizeof theirs->mark);
    theirs->max_version = read_u32(&body);
    theirs->features = read_u32(&body);
    read_bytes(&body, theirs->challenge, sizeof theirs->challenge);
    code = negotiate("cluster", support_of(ours), support_of(theirs), &wire->agreement, error);
    if (code == 0)
        code = check_hello(ours, theirs, side, error);
    return code ? code : wire_check_end(&body, "a hello", error);
}

/* ---- Proofs ---- */

static int make_proof(const struct handshake *handshake, struct wire *wire,
                      enum connection_side prover, uint8_t proof[crypto_auth_BYTES],
                      struct error *error)
{
    struct transcript transcript = {prover, {handshake->hellos[0], handshake->hellos[1]}};
    if (wire->tls && !tls_binding(wire->tls, transcript.binding))
        return FAIL_MEMORY(error);
    crypto_auth(proof, (const uint8_t *)&transcript,
                wire->tls ? sizeof transcript : offsetof(struct transcript, binding),
                handshake->credentials->secret.key);
    return 0;
}

static int give_proof(const struct handshake *handshake, struct wire *wire, struct error *error)
{
    uint8_t proof[crypto_auth_BYTES];
    int code = make_proof(handshake, wire, handshake->side, proof, error);
    if (code == 0) {
        write_bytes(wire_begin(wire, FRAME_PROOF), proof, sizeof proof);
        wire_end(wire);
    }
    return code;
}

static int take_proof(const struct handshake *handshake, struct wire *wire, int64_t deadline_ns,
                      struct error *error)
{
    uint8_t given[crypto_auth_BYTES] = {0};
    uint8_t right[crypto_auth_BYTES];
    struct reader body;
    int code = wire_expect(wire, FRAME_PROOF, &body, sizeof given, deadline_ns, error);
    if (code != 0 || (code = make_proof(handshake, wire, !handshake->side, right, error)) != 0)
        return code;
    read_bytes(&body, given, sizeof given);
    if (sodium_memcmp(given, right, sizeof right) != 0)
        return FAIL(error, EACCES,
                    "the secrets differ, or the handshake was altered on the way; give both sides "
                    "the same --secret-file");
    return 0;
}

/* ---- Encryption ---- */

static const char *why_no_tls(const struct handshake *handshake)
{
    const struct hello *theirs = &handshake->hellos[!handshake->side];
    if (support_of(theirs).features == 0)
        return "it is of release 0.1";
    return theirs->has_secret ? "it has --encryption off" : "it has no --tls-cert";
}

/* The hello is the last that is sent in the clear, and is far smaller than any socket's buffer. */
static int begin_tls(const struct handshake *handshake, struct wire *wire, struct error *error)
{
    const struct credentials *credentials = handshake->credentials;
    if (wire_flush(wire, 0, error) != 0)
        return FAIL(error, ECONNRESET, "it closed the connection");
    if (wire->agreement.features & CLUSTER_TLS_BY_CERTIFICATE) {
        wire->tls = tls_begin_with_certificate(credentials->tls, wire->fd, handshake->side,
                                               credentials->certificate_name);
    } else {
        uint8_t key[TLS_KEY_BYTES];
        crypto_kdf_derive_from_key(key, sizeof key, 0, "kvrg-tls", credentials->secret.key);
        wire->tls = tls_begin_with_key(credentials->tls, wire->fd, handshake->side, key);
    }
    return wire->tls ? 0 : FAIL_MEMORY(error);
}

static void warn_of_clear_text(const struct handshake *handshake, const struct wire *wire)
{
    struct address_parts other = address_of_socket(wire->fd, THEIR_END);
    log_warning("the connection with %s at %s is not encrypted, since %s; --encryption required "
                "would refuse it",
                service_name(handshake->side == DIALLER ? handshake->hellos[DIALLER].service
                                                        : SERVICE_PEER),
                other.host, why_no_tls(handshake));
}

const char *handshake_encryption(const struct wire *wire)
{
    if (!wire->tls)
        return "none";
    return wire->agreement.features & CLUSTER_TLS_BY_CERTIFICATE ? "certificates" : "secret";
}

/* ---- The steps ---- */

static int begin_proofs(struct handshake *handshake, struct wire *wire, struct error *error)
{
    handshake->state = AWAITING_PROOF;
    return handshake->side == DIALLER ? give_proof(handshake, wire, error) : 0;
}

static int choose_encryption(struct handshake *handshake, struct wire *wire, struct error *error)
{
    wire->reads_exactly = false;
    if (wire->agreement.features & ANY_TLS) {
        handshake->state = SHAKING_TLS;
        return begin_tls(handshake, wire, error);
    }
    if (handshake->credentials->needs_encryption)
        return FAIL(error, EPERM, "encryption is required here, and %s", why_no_tls(handshake));
    return begin_proofs(handshake, wire, error);
}

static int end_proofs(struct handshake *handshake, struct wire *wire, struct error *error)
{
    handshake->state = FLUSHING;
    if (handshake->credentials->tls && !wire->tls)
        warn_of_clear_text(handshake, wire);
    return handshake->side == LISTENER ? give_proof(handshake, wire, error) : 0;
}

int handshake_advance(struct handshake *handshake, struct wire *wire, int64_t deadline_ns,
                      struct error *error)
{
    int code = 0;
    if (handshake->state == AWAITING_HELLO &&
        (code = take_hello(handshake, wire, deadline_ns, error)) == 0)
        code = choose_encryption(handshake, wire, error);
    if (code == 0 && handshake->state == SHAKING_TLS &&
        (code = wire_shake_tls(wire, deadline_ns, error)) == 0)
        code = begin_proofs(handshake, wire, error);
    if (code == 0 && handshake->state == AWAITING_PROOF &&
        (code = take_proof(handshake, wire, deadline_ns, error)) == 0)
        code = end_proofs(handshake, wire, error);
    return code ? code : wire_flush(wire, deadline_ns, error);
}

int handshake_dial(struct wire *wire, const char *address, enum service service,
                   const struct credentials *credentials, int64_t deadline_ns, struct error *error)
{
    *wire = (struct wire){.fd = -1};
    int fd = address_connect(address, deadline_ns, error);
    if (fd < 0)
        return fd;
    *wire = wire_open(fd);
    struct handshake handshake;
    handshake_begin(&handshake, wire, DIALLER, service, credentials);
    int code = handshake_advance(&handshake, wire, deadline_ns, error);
    /* Only a refusal to go without TLS is news to the other side. */
    if (code != 0)
        wire_close(wire, code == -EPERM ? error->text : NULL);
    return code;
}

int handshake_accept(struct wire *wire, enum service service, const struct credentials *credentials,
                     int64_t deadline_ns, struct error *error)
{
    struct handshake handshake;
    handshake_begin(&handshake, wire, LISTENER, service, credentials);
    return handshake_advance(&handshake, wire, deadline_ns, error);
}
