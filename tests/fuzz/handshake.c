/* The first words of a client on the Unix socket, and of another host on TCP. */
#include "base/net/handshake.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "shmipc/message.h"
#include "tests/fuzz/fuzz.h"

static bool greet_client(int fd)
{
    static struct attach_spec spec;
    struct message message;
    struct error error;
    int code = message_expect(fd, MESSAGE_ATTACH, &message, 0, &error);
    if (code == 0) {
        spec = (struct attach_spec){0};
        code = attach_decode(message.payload, message.bytes, &spec, &error);
        attach_spec_free(&spec);
        message_free(&message);
    }
    close(fd);
    return code == 0;
}

/* No input can know the challenge, so the best that one can do is to fail at the proof. */
static bool greet_host(int fd)
{
    static const struct credentials credentials = {{true, "a secret"}};
    struct wire wire = wire_open(fd);
    struct error error;
    int code = handshake_accept(&wire, SERVICE_PEER, &credentials, 0, &error);
    MUST(code != 0 && text_is_printable(error.text));
    MUST(wire.agreement.version <= MAX_CLUSTER_VERSION &&
         (wire.agreement.features & ~(uint32_t)CLUSTER_FEATURES) == 0);
    wire_flush(&wire, 0, &(struct error){""});
    wire_close(&wire, NULL);
    return strstr(error.text, "the secrets differ");
}

bool fuzz_try(struct reader input)
{
    bool is_host = read_u8(&input) & 1;
    bool taken = (is_host ? greet_host : greet_client)(fuzz_socket_open(input));
    fuzz_socket_close(NULL);
    return taken;
}

bool fuzz_example(unsigned number, struct writer *out)
{
    write_bytes(out, &number, 1);
    int fd = fuzz_socket_open((struct reader){0});
    if (number == 0) {
        struct writer payload = {0};
        attach_encode(fuzz_worker(), &payload);
        struct message message = {MESSAGE_ATTACH, (uint32_t)payload.bytes, 0, payload.data};
        MUST(message_send(fd, &message, NEVER, &(struct error){""}) == 0);
        free(payload.data);
        close(fd);
    } else {
        greet_host(fd); /* its hello will do for the other side's */
    }
    fuzz_socket_close(out);
    if (number == 1)
        write_bytes(out, (uint32_t[10]){FRAME_PROOF, 32}, 40);
    return number < 2;
}
