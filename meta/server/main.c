/* kvring-meta: connections have threads of their own, and this one clears up after dead epochs. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/net/server.h"
#include "base/options.h"
#include "base/service.h"
#include "base/units.h"
#include "base/version.h"
#include "meta/server/requests.h"
#include "meta/server/shared.h"
#include "meta/server/web.h"

#define MAX_CONNECTIONS 16384
#define STOP_TIMEOUT_NS (10 * SECOND)
#define IDLE_PAUSE_NS (100 * MILLISECOND)
#define SWEEP_PAUSE_NS (100 * MICROSECOND) /* about as long as a step, which holds the lock */
#define WARNING_PAUSE_NS (60 * SECOND)

struct meta {
    const char *http_address;
    uint64_t max_entries;
    struct credentials_config credentials_config;
    struct credentials credentials;
    struct net_server_config config;
    struct net_server server;
    struct shared_catalog shared;
    bool sweeping;
    uint64_t refusals_logged;
    int64_t next_warning_ns;
};

static void read_options(struct meta *meta, int argc, char **argv)
{
    struct log_config log;
    const struct option_spec options[] = {
        {"listen", OPTION_TEXT, &meta->config.listen, "HOST:PORT", "127.0.0.1:7100",
         "Where sidecars reach it. Port 0 takes a free one."},
        CREDENTIALS_OPTIONS(meta->credentials_config),
        {"allow-no-secret", OPTION_SWITCH, &meta->config.allow_no_secret, NULL, "off",
         "Listen beyond loopback without a secret, trusting all who can connect."},
        {"max-entries", OPTION_COUNT, &meta->max_entries, "N", "100000000",
         "The most entries, each a block at one host and under 100 bytes. More are left out.", 1},
        HTTP_OPTION(meta->http_address),
        LOG_OPTIONS(log),
        {0},
    };
    const struct program program = {
        .name = "kvring-meta",
        .usage = "[OPTION]...\nThe kvring directory: knows which host holds which block.",
        .options = options,
    };
    options_parse(&program, argc, argv);
    log_configure(log);
}

static void warn_of_refusals(struct meta *meta, struct catalog_stats stats, int64_t now_ns)
{
    if (stats.refused_entries == meta->refusals_logged || now_ns < meta->next_warning_ns)
        return;
    log_warning("left out %" PRIu64 " new entries, whose blocks peers will miss; it holds %" PRIu64
                " and --max-entries is %" PRIu64 "; raise that, or give it more memory",
                stats.refused_entries - meta->refusals_logged, stats.entries, meta->max_entries);
    meta->refusals_logged = stats.refused_entries;
    meta->next_warning_ns = now_ns + WARNING_PAUSE_NS;
}

/* One short step. True if there is more to do. */
static bool clear_up(struct meta *meta)
{
    struct address owner;
    int64_t now_ns = shared_lock_to_change(&meta->shared);
    bool expired = catalog_expire_one(meta->shared.catalog, now_ns, &owner);
    bool sweeping = catalog_sweep(meta->shared.catalog);
    struct catalog_stats stats = catalog_stats(meta->shared.catalog);
    shared_unlock(&meta->shared);
    meta->shared.expired_epochs += expired;
    if (expired)
        log_warning("the epoch of %s expired: its heartbeats have stopped", owner.text);
    if (meta->sweeping && !sweeping)
        log_info("swept the dead epochs; %" PRIu64 " entries are left in %s", stats.entries,
                 units_format_size(stats.table_bytes).text);
    meta->sweeping = sweeping;
    warn_of_refusals(meta, stats, now_ns);
    return expired || sweeping;
}

static int serve_until_signal(struct meta *meta, int signal_fd, struct error *error)
{
    struct web_source source = {&meta->shared, &meta->server, meta->max_entries};
    struct http http = {meta_write_page, &source};
    int code = net_server_open(&meta->server, &meta->config, error);
    if (code != 0 || (code = net_server_start(&meta->server, error)) != 0 ||
        (code = http_open(&http, meta->http_address, error)) != 0)
        return code;
    log_info("kvring-meta " KVRING_VERSION " listens on %s %s a secret",
             address_join(&meta->server.bound).text,
             meta->credentials.secret.present ? "with" : "without");
    service_notify("READY=1");
    struct pollfd stop = {.fd = signal_fd, .events = POLLIN};
    while (!stop.revents) {
        struct timespec pause = clock_timespec(clear_up(meta) ? SWEEP_PAUSE_NS : IDLE_PAUSE_NS);
        ppoll(&stop, 1, &pause, NULL);
    }
    log_info("stopping");
    service_notify("STOPPING=1");
    http_close(&http);
    return 0;
}

static int run(struct meta *meta, struct error *error)
{
    int signal_fd = service_prepare(error);
    int code = signal_fd < 0
                   ? signal_fd
                   : credentials_open(&meta->credentials, &meta->credentials_config, error);
    if (code != 0)
        return code;
    struct key seed;
    randombytes_buf(&seed, sizeof seed);
    uint64_t mark;
    randombytes_buf(&mark, sizeof mark);
    if (!(meta->shared.catalog = catalog_create(seed, meta->max_entries)) ||
        !(meta->shared.erasures = erasure_book_create(mark, clock_now_ns())))
        return FAIL_MEMORY(error);
    code = serve_until_signal(meta, signal_fd, error);
    if (!net_server_close(&meta->server, clock_now_ns() + STOP_TIMEOUT_NS))
        return FAIL(error, ETIMEDOUT, "a connection did not end within %.0f s",
                    clock_seconds(STOP_TIMEOUT_NS));
    credentials_close(&meta->credentials);
    catalog_destroy(meta->shared.catalog);
    erasure_book_destroy(meta->shared.erasures);
    return code;
}

int main(int argc, char **argv)
{
    static struct meta meta = {
        .config = {.credentials = &meta.credentials,
                   .service = SERVICE_DIRECTORY,
                   .max_connections = MAX_CONNECTIONS,
                   .serve = requests_serve,
                   .context = &meta.shared},
        .shared = {.turnstile = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_RWLOCK_INITIALIZER},
    };
    read_options(&meta, argc, argv);
    log_start_writer();
    struct error error;
    int code = run(&meta, &error);
    if (code != 0)
        log_error("%s", error.text);
    log_stop_writer();
    return code ? EXIT_FAILURE : EXIT_SUCCESS;
}
