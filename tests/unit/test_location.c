#include "meta/back_end.h"
#include "tests/unit/suites.h"

static struct directory_location location;
static struct error error;

static int locate(const char *url, const char *password_file)
{
    return directory_locate(&location, url, password_file, &(struct credentials){0}, &error);
}

static const struct {
    const char *url, *last_seed, *user, *password;
    uint32_t seed_count, database;
} good[] = {
    {"kvring://node1:7101", "node1:7101", "", "", 1},
    {" \"KVRING://[::1]/\"\n", "[::1]:7100", "", "", 1},
    {"redis://node1", "node1:6379", "", "", 1},
    {"valkey://:hunter2@a:1,b,[fd00::5]:3/12", "[fd00::5]:3", "", "hunter2", 3, 12},
    {"redis://k%76:hunter2%40%2f%25@a", "a:6379", "kv", "hunter2@/%", 1},
    {"redis://kv:hunter2:@/,@a/0", "a:6379", "kv", "hunter2:@/,", 1},
};

START_TEST(a_url_is_read_as_meant_and_shown_without_its_password)
{
    ck_assert_msg(locate(good[_i].url, NULL) == 0, "%s", error.text);
    ck_assert((location.back_end == &kvring_back_end) == (strcasestr(good[_i].url, "kvring") != 0));
    ck_assert_uint_eq(location.seed_count, good[_i].seed_count);
    ck_assert_str_eq(location.seeds[location.seed_count - 1].text, good[_i].last_seed);
    ck_assert_str_eq(location.login.user, good[_i].user);
    ck_assert_str_eq(location.login.password, good[_i].password);
    ck_assert_uint_eq(location.database, good[_i].database);
    ck_assert_ptr_null(strstr(location.shown, "hunter2"));
}

static const struct {
    const char *url, *shown, *sentinel_user, *sentinel_password;
    bool uses_tls;
} dialects[] = {
    {"rediss://:hunter2@a/1", "rediss://a/1", "", "", true},
    {"VALKEYS://:hunter2@[::1]", "valkeys://[::1]", "", "", true},
    {"redis+sentinel://:hunter2@a,[::1]:2/m", "redis+sentinel://a:26379,[::1]:2/m/0", "", ""},
    {"valkeys+sentinel://:hunter2@a/m%2D1/3", "valkeys+sentinel://a:26379/m-1/3", "", "", true},
    {"redis-sentinel://:hunter2@a/3#m", "redis+sentinel://a:26379/m/3", "", ""},
    {"rediss-sentinel://:hunter2@a?sentinelMasterId=m", "rediss+sentinel://a:26379/m/0", "", "",
     true},
    {"redis+sentinel://:hunter2@a/3?mastername=m&sentinelusername=u&sentinelpassword=p%40",
     "redis+sentinel://a:26379/m/3", "u", "p@"},
    {"valkey-sentinel://:hunter2@a?sentinel_password=p/q#m", "valkey+sentinel://a:26379/m/0", "",
     "p/q"},
    {"redis-sentinel://:hunter2@a#m?sentinelPassword=p", "redis+sentinel://a:26379/m/0", "", "p"},
};

START_TEST(the_urls_of_other_clients_for_tls_and_sentinel_are_understood)
{
    ck_assert_msg(locate(dialects[_i].url, NULL) == 0, "%s", error.text);
    ck_assert_str_eq(location.shown, dialects[_i].shown);
    ck_assert_str_eq(location.login.password, "hunter2");
    ck_assert_str_eq(location.sentinel_login.user, dialects[_i].sentinel_user);
    ck_assert_str_eq(location.sentinel_login.password, dialects[_i].sentinel_password);
    ck_assert(location.uses_tls == dialects[_i].uses_tls);
}

static const struct {
    const char *url;
    struct tls_files files;
    bool is_required;
    const char *complaint;
} settings[] = {
    {"rediss://a", {0}, true},
    {"kvring://a", {0}, true},
    {"redis://a"},
    {"redis://:hunter2@a", {0}, true, "--encryption required refuses --meta redis://a"},
    {"redis+sentinel://a/m", {0}, true, "--encryption required refuses"},
    {"redis://a", {.authority = "ca"}, false, "--meta-tls-ca would be unused"},
    {"kvring://a", {.key = "key"}, false, "--meta-tls-key would be unused"},
    {"rediss://a", {.authority = "/dev/null"}, false, "--meta-tls-ca /dev/null"},
    {"rediss://a", {.certificate = "cert"}, false, "--meta-tls-key"},
};

START_TEST(a_url_must_agree_with_the_flags_for_encryption)
{
    struct credentials credentials = {.refuses_rdma = settings[_i].is_required};
    ck_assert_int_eq(directory_locate(&location, settings[_i].url, NULL, &credentials, &error), 0);
    int code = directory_location_open(&location, &settings[_i].files, &error);
    directory_location_close(&location);
    ck_assert_msg((code < 0) == (settings[_i].complaint != NULL), "%s", error.text);
    if (code < 0)
        ck_assert_contains(error.text, settings[_i].complaint);
}

static const struct {
    const char *url, *complaint, *password_file;
} bad[] = {
    {"", "not a URL"},
    {":hunter2@node1:7100", "not a URL"},
    {"http://:hunter2@a", "unknown scheme http://"},
    {"kvring+sentinel://a/m", "unknown scheme kvring+sentinel://"},
    {"redis+cluster://a", "unknown scheme"},
    {"redis://:hunter2@a:26379?master_name=m", "redis+sentinel://"},
    {"redis+sentinel://:hunter2@a", "names no master"},
    {"redis-sentinel://:hunter2@a/0", "names no master"},
    {"redis+sentinel://a/m/one", "database number"},
    {"redis+sentinel://a/m#n", "twice"},
    {"redis+sentinel://a/m?sentinel_password=x#hunter2", "%23"},
    {"redis+sentinel://a/m?sentinel_password=x&hunter2", "unknown option"},
    {"redis+sentinel://a/m?sentinel_password=x@hunter2", "%40"},
    {"redis+sentinel://a/m?sentinel_username=u", "without sentinel_password"},
    {"redis+sentinel://a/m?sentinel_password=hunter2&sentinel_password_file=/dev/null", "keep one"},
    {"redis+sentinel://a/m?sentinel_password_file=/dev/null", "/dev/null is empty"},
    {"kvring://:hunter2@a:1", "--secret-file"},
    {"kvring://a:1", "--secret-file", "/dev/null"},
    {"kvring://a:1,b:2", "too many hosts"},
    {"kvring://a:1/2", "nothing after its port"},
    {"redis://", "host 1"},
    {"redis://user:hunter2", "host 1"},
    {"redis://a,b:70000", "host 2"},
    {"redis://a:0", "host 1"},
    {"redis://fd00::5", "brackets"},
    {"redis://a/0?password=hunter2", "database number"},
    {"redis://hunter2@a", "no colon"},
    {"redis://:hunter2%@a", "%25"},
    {"redis://:hunter2%00@a", "%25"},
    {"redis://:hunter2@a", "keep one", "/dev/null"},
    {"redis://a", "--meta-password-file: /dev/null is empty", "/dev/null"},
    {"redis://a,a,a,a,a,a,a,a,a,a,a,a,a,a,a,a,a", "takes 16"},
};

START_TEST(a_bad_url_is_refused_by_name_and_without_its_password)
{
    ck_assert_int_lt(locate(bad[_i].url, bad[_i].password_file), 0);
    ck_assert_contains(error.text, "--meta");
    ck_assert_contains(error.text, bad[_i].complaint);
    ck_assert_ptr_null(strstr(error.text, "hunter2"));
}

void add_location_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_url_is_read_as_meant_and_shown_without_its_password, 0,
                        COUNT_OF(good));
    tcase_add_loop_test(tests, the_urls_of_other_clients_for_tls_and_sentinel_are_understood, 0,
                        COUNT_OF(dialects));
    tcase_add_loop_test(tests, a_url_must_agree_with_the_flags_for_encryption, 0,
                        COUNT_OF(settings));
    tcase_add_loop_test(tests, a_bad_url_is_refused_by_name_and_without_its_password, 0,
                        COUNT_OF(bad));
}
