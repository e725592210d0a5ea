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
    ck_assert_str_eq(location.user, good[_i].user);
    ck_assert_str_eq(location.password, good[_i].password);
    ck_assert_uint_eq(location.database, good[_i].database);
    ck_assert_ptr_null(strstr(location.shown, "hunter2"));
}

static const struct {
    const char *url, *complaint, *password_file;
} bad[] = {
    {"", "not a URL"},
    {":hunter2@node1:7100", "not a URL"},
    {"http://:hunter2@a", "unknown scheme http://"},
    {"rediss://:hunter2@a", "rediss:// needs TLS"},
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
    tcase_add_loop_test(tests, a_bad_url_is_refused_by_name_and_without_its_password, 0,
                        COUNT_OF(bad));
}
