#include "base/net/handshake.h"

#include <errno.h>
#include <sodium.h>
#include <string.h>

#include "base/net/address.h"
#include "base/util.h"

#define MAGIC 0x6372766bU /* "kvrc" */
#define MAX_HELLO_BYTES 1024

#define SUPPORT_MARK "versions"

/*
 * Every version begins with these fields. Release 0.1 refuses a longer hello, and takes the last
 * four fields for one random challenge. So it accepts this one, and its proof covers all of it.
 */
struct hello {
    uint32_t magic;
    uint32_t min_version;
    uint32_t service;
    uint32_t has_secret;
    char mark[8]; /* SUPPORT_MARK, or else the next two fields are random too */
    uint32_t max_version;
    uint32_t features;
    uint8_t challenge[16];
};

enum side {
    DIALLER,
    LISTENER,
};

/* A proof covers who gives it and both hellos, so it is of no use in any other place. */
struct transcript {
    uint32_t prover;
    struct hello hellos[2];
};

_Static_assert(sizeof(struct transcript) == 100, "both sides sign the same bytes");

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

static int check_hello(const struct hello *ours, const struct hello *theirs, enum side side,
                       struct error *error)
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

static int trade_hellos(struct wire *wire, struct transcript *transcript, enum side side,
                        int64_t deadline_ns, struct error *error)
{
    struct hello *ours = &transcript->hellos[side];
    struct hello *theirs = &transcript->hellos[!side];
    randombytes_buf(ours->challenge, sizeof ours->challenge);
    write_bytes(wire_begin(wire, FRAME_HELLO), ours, sizeof *ours);
    wire_end(wire);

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

static void give_proof(struct wire *wire, struct transcript *transcript, enum side side,
                       const struct secret *secret)
{
    uint8_t proof[crypto_auth_BYTES];
    transcript->prover = side;
    crypto_auth(proof, (const uint8_t *)transcript, sizeof *transcript, secret->key);
    write_bytes(wire_begin(wire, FRAME_PROOF), proof, sizeof proof);
    wire_end(wire);
}

static int take_proof(struct wire *wire, struct transcript *transcript, enum side prover,
                      const struct secret *secret, int64_t deadline_ns, struct error *error)
{
    uint8_t proof[crypto_auth_BYTES];
    struct reader body;
    int code = wire_expect(wire, FRAME_PROOF, &body, sizeof proof, deadline_ns, error);
    if (code != 0)
        return code;
    read_bytes(&body, proof, sizeof proof);
    transcript->prover = prover;
    if (crypto_auth_verify(proof, (const uint8_t *)transcript, sizeof *transcript, secret->key) !=
        0)
        return FAIL(error, EACCES, "the secrets differ; give both sides the same --secret-file");
    return 0;
}

static int shake(struct wire *wire, enum side side, enum service service,
                 const struct secret *secret, int64_t deadline_ns, struct error *error)
{
    struct transcript transcript = {0};
    transcript.hellos[side] = (struct hello){
        .magic = MAGIC,
        .min_version = MIN_CLUSTER_VERSION,
        .service = service,
        .has_secret = secret->present,
        .max_version = MAX_CLUSTER_VERSION,
        .features = CLUSTER_FEATURES,
    };
    memcpy(transcript.hellos[side].mark, SUPPORT_MARK, sizeof transcript.hellos[side].mark);
    int code = trade_hellos(wire, &transcript, side, deadline_ns, error);
    if (code != 0)
        return code;
    if (side == DIALLER)
        give_proof(wire, &transcript, side, secret);
    code = take_proof(wire, &transcript, side == DIALLER ? LISTENER : DIALLER, secret, deadline_ns,
                      error);
    if (code == 0 && side == LISTENER)
        give_proof(wire, &transcript, side, secret);
    return code ? code : wire_flush(wire, deadline_ns, error);
}

int handshake_dial(struct wire *wire, const char *address, enum service service,
                   const struct secret *secret, int64_t deadline_ns, struct error *error)
{
    *wire = (struct wire){.fd = -1};
    int fd = address_connect(address, deadline_ns, error);
    if (fd < 0)
        return fd;
    *wire = wire_open(fd);
    int code = shake(wire, DIALLER, service, secret, deadline_ns, error);
    if (code != 0)
        wire_close(wire, NULL);
    return code;
}

int handshake_accept(struct wire *wire, enum service service, const struct secret *secret,
                     int64_t deadline_ns, struct error *error)
{
    return shake(wire, LISTENER, service, secret, deadline_ns, error);
}
