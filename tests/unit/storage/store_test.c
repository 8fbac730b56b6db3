/* The store through its public headers, on a real folder. */
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/file.h"
#include "storage/answers.h"
#include "storage/blob_writer.h"
#include "storage/evicted.h"
#include "storage/repository.h"
#include "tests/unit/check.h"

/* Holds three of the usual blobs, and not four. */
#define CAP (8 * MIB)
#define USUAL (2 * MIB)

static const struct repo local = { "", "app" }, other = { "", "other" };
static const struct repo cached = { "origin.test", "app" };

static char folder[64];
static struct store *store;
static struct error err;

#define assert_ok(call) check_ok(#call, call)
#define assert_fails(call, wanted) (assert_false(call), assert_int_equal(err.kind, wanted))

static void check_ok(const char *call, bool ok)
{
    if (!ok)
        check_failed(call, error_message(&err).text, "success");
}

static bool reopen(uint64_t max_size)
{
    store_drop(&store);
    store = store_open(&(struct store_options){ folder, max_size, HOUR, 0 }, &err);
    return store;
}

static int set_up(UNUSED void **state)
{
    TEXT_COPY(folder, "/tmp/store_test.XXXXXX");
    return mkdtemp(folder) && reopen(CAP) ? 0 : -1;
}

static int remove_entry(const char *path, UNUSED const struct stat *st, UNUSED int kind,
                        UNUSED struct FTW *walk)
{
    return remove(path);
}

static int tear_down(UNUSED void **state)
{
    store_drop(&store);
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

struct file_name {
    char text[256];
};

static struct file_name in_folder(const char *path)
{
    struct file_name name;

    snprintf(name.text, sizeof name.text, "%s/%s", folder, path);
    return name;
}

static struct file_name file_of(const struct digest *digest)
{
    struct digest_text text = digest_text(digest);
    struct file_name name;

    snprintf(name.text, sizeof name.text, "%s/blobs/sha256/%.2s/%s", folder, text.text + 7,
             text.text + 7);
    return name;
}

static bool has_file(const struct digest *digest)
{
    return access(file_of(digest).text, F_OK) == 0;
}

static void flip_bit(const char *path, uint64_t offset)
{
    AUTO(drop_fd) int fd = open(path, O_RDWR);
    char byte;

    assert_true(file_read_at(fd, &byte, 1, offset));
    byte ^= 1;
    assert_true(file_write_at(fd, &byte, 1, offset));
}

static bool try_add(const struct repo *repo, char fill, size_t size, struct digest *digest)
{
    AUTO(drop_mem) char *bytes = memset(xalloc(size + 1), fill, size);
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(store, repo, &err);

    *digest = digest_of(DIGEST_SHA256, bytes, size);
    return writer && blob_writer_reserve(writer, size, &err) &&
           blob_writer_write(writer, bytes, size, 0, &err) &&
           blob_writer_publish(writer, repo, digest, size, &err);
}

static struct digest add(const struct repo *repo, char fill, size_t size)
{
    struct digest digest;

    assert_ok(try_add(repo, fill, size, &digest));
    return digest;
}

static bool use(const struct repo *repo, const struct digest *digest)
{
    AUTO(blob_close) struct blob blob = { 0 };

    return blob_open(store, repo, digest, &blob, &err);
}

/* Pushes an image whose config is its only blob. */
static bool push_image(const char *tag, const struct digest *blob, size_t size, struct digest *out)
{
    AUTO(document_drop) struct document document = { .media_type = MEDIA_OCI_MANIFEST };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(strings_drop) struct strings tags = { 0 };

    buf_printf(&document.body,
               "{\"schemaVersion\":2,\"layers\":[],\"annotations\":{\"tag\":\"%s\"},"
               "\"config\":{\"mediaType\":\"a/b\",\"digest\":\"%s\",\"size\":%zu}}",
               tag, digest_text(blob).text, size);
    *out = document.digest = digest_of(DIGEST_SHA256, document.body.data, document.body.length);
    strings_add(&tags, tag);
    assert_ok(manifest_parse(document.body.data, document.body.length, &manifest, &err));
    return repository_push_manifest(store, &local, &document, &manifest, &tags, &err);
}

static void a_blob_is_found_only_through_its_repositories(UNUSED void **state)
{
    struct digest digest = add(&local, 'a', 100), empty = add(&local, 'a', 0);

    assert_ok(reopen(CAP) && use(&local, &digest) && use(&local, &empty));
    assert_fails(use(&other, &digest), ERR_NOT_FOUND);
    assert_fails(use(&cached, &digest), ERR_NOT_FOUND);

    assert_ok(repository_link(store, &other, &digest, &err));
    assert_ok(repository_delete_blob(store, &local, &digest, &err) && use(&other, &digest));
    assert_ok(repository_delete_blob(store, &other, &digest, &err));
    assert_false(has_file(&digest));
    assert_int_equal(store_usage(store).blobs, 1);
}

static void the_least_recently_used_goes_even_across_a_restart(UNUSED void **state)
{
    struct digest a = add(&cached, 'a', USUAL), b = add(&cached, 'b', USUAL);
    struct digest c = add(&cached, 'c', USUAL);

    assert_ok(use(&cached, &a));
    add(&cached, 'd', USUAL);
    assert_true(has_file(&a) && !has_file(&b) && has_file(&c));

    assert_ok(use(&cached, &c) && reopen(CAP));
    add(&cached, 'e', USUAL);
    assert_true(!has_file(&a) && has_file(&c));
}

static void pushed_pinned_and_leased_blobs_stay(UNUSED void **state)
{
    struct digest pushed = add(&local, 'a', USUAL), pinned = add(&cached, 'b', USUAL);
    struct digest leased = add(&cached, 'c', USUAL), extra;

    assert_ok(repository_pin(store, &cached, "v1", &pinned, 1, &err));
    blob_lease(store, &leased);
    assert_fails(try_add(&cached, 'd', USUAL, &extra), ERR_NO_SPACE);
    check_holds("a full store", error_message(&err).text, "raise max_size");
    assert_true(has_file(&pushed) && has_file(&pinned) && has_file(&leased));

    assert_ok(repository_unpin(store, &cached, "v1", &err));
    add(&cached, 'd', USUAL);
    assert_false(has_file(&pinned));
}

static void nothing_is_evicted_for_what_cannot_fit(UNUSED void **state)
{
    struct digest open = add(&cached, 'a', 2 * USUAL), idle = add(&cached, 'b', USUAL), extra;
    AUTO(blob_close) struct blob blob = { 0 };
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(store, &local, &err);

    assert_fails(blob_writer_reserve(writer, CAP, &err), ERR_NO_SPACE);
    assert_fails(blob_writer_reserve(writer, INT64_MAX, &err), ERR_NO_SPACE);
    assert_ok(blob_open(store, &cached, &open, &blob, &err));
    assert_fails(try_add(&cached, 'c', 2 * USUAL, &extra), ERR_NO_SPACE);
    assert_true(has_file(&open) && has_file(&idle));
}

static void nothing_is_evicted_if_the_rest_is_leased(UNUSED void **state)
{
    struct digest idle = add(&cached, 'a', USUAL), leased = add(&cached, 'b', 2 * USUAL), extra;

    blob_lease(store, &leased);
    assert_fails(try_add(&cached, 'c', 2 * USUAL, &extra), ERR_NO_SPACE);
    assert_true(has_file(&idle) && has_file(&leased));
}

static void an_eviction_counts_before_it_is_committed(UNUSED void **state)
{
    struct digest a = add(&cached, 'a', 2 * USUAL);
    struct blob_writer *writer = blob_writer_new(store, &cached, &err);

    assert_ok(blob_writer_reserve(writer, 2 * USUAL, &err));
    assert_false(has_file(&a) || use(&cached, &a));
    assert_fails(repository_pin(store, &cached, "v1", &a, 1, &err), ERR_INCOMPLETE);
    assert_fails(repository_link(store, &local, &a, &err), ERR_NOT_FOUND);
    blob_writer_drop(&writer);

    add(&cached, 'a', 2 * USUAL);
    assert_ok(use(&cached, &a) && reopen(CAP) && use(&cached, &a));
    assert_int_equal(store_usage(store).blobs, 1);
}

static struct digest cache_image(const struct digest *blob, unsigned serial)
{
    AUTO(document_drop) struct document document = { .media_type = MEDIA_OCI_MANIFEST };

    buf_printf(&document.body,
               "{\"schemaVersion\":2,\"layers\":[],\"annotations\":{\"serial\":\"%u\"},"
               "\"config\":{\"mediaType\":\"a/b\",\"digest\":\"%s\",\"size\":7}}",
               serial, digest_text(blob).text);
    document.digest = digest_of(DIGEST_SHA256, document.body.data, document.body.length);
    assert_ok(repository_cache_manifest(store, &cached, &document, NULL, &err));
    return document.digest;
}

static void a_blob_is_named_while_any_cached_manifest_names_it(UNUSED void **state)
{
    struct digest blob = add(&local, 'a', 7);
    struct digest one = cache_image(&blob, 1), two = cache_image(&blob, 2);
    uint64_t size = 0;

    assert_true(repository_names_blob(store, &cached, &blob, &size) && size == 7);
    assert_ok(repository_delete_manifest(store, &cached, &one, &err));
    assert_true(repository_names_blob(store, &cached, &blob, NULL));
    assert_ok(repository_delete_manifest(store, &cached, &two, &err));
    assert_false(repository_names_blob(store, &cached, &blob, NULL));
}

static void a_shared_blob_is_served_at_once_and_after_a_restart(UNUSED void **state)
{
    struct digest blob = add(&local, 'a', 7);

    assert_ok(repository_share(store, &cached, &blob, &err) && use(&cached, &blob));
    assert_ok(reopen(CAP) && use(&cached, &blob));
}

static bool has_answer(const char *key, const char *body)
{
    AUTO(answer_drop) struct answer answer = { 0 };

    return answer_get(store, &cached, key, &answer) && answer.found == (body != NULL) &&
           (!body || text_equal(answer.body.data, body));
}

static void answers_are_bounded_and_a_pinned_image_keeps_its_own(UNUSED void **state)
{
    struct digest blob = add(&cached, 'a', 7), pinned = cache_image(&blob, 1);
    struct digest unpinned = cache_image(&blob, 2);
    static const char filler[20 * KIB];
    char key[16];

    answer_put(store, &cached, "pinned", &pinned, true, "list", 4);
    answer_put(store, &cached, "unpinned", &unpinned, true, "list", 4);
    answer_put(store, &cached, "missing", NULL, false, NULL, 0);
    answer_put(store, &cached, "forgotten", NULL, false, NULL, 0);
    assert_true(has_answer("pinned", "list") && has_answer("missing", NULL));
    assert_ok(repository_pin(store, &cached, "v1", &pinned, 1, &err) && reopen(CAP));
    answer_forget(store, &cached, "forgotten");
    assert_true(has_answer("missing", NULL) && !has_answer("forgotten", NULL));

    /* First answers about nothing that is stored, then answers about a stored image. */
    for (unsigned round = 0; round < 2; round++) {
        for (unsigned i = 0; i < 40; i++) {
            snprintf(key, sizeof key, "%u %u", round, i);
            answer_put(store, &cached, key, round ? &unpinned : NULL, true, filler, sizeof filler);
        }
        assert_ok(reopen(CAP));
        assert_true(has_answer("pinned", "list") && !has_answer("missing", NULL));
        assert_true(has_answer("unpinned", "list") == (round == 0));
    }
}

static void a_deleted_blob_counts_until_it_is_closed(UNUSED void **state)
{
    struct digest digest = add(&local, 'a', 3 * USUAL), extra;
    struct blob blob = { 0 };
    char last;

    assert_ok(blob_open(store, &local, &digest, &blob, &err));
    assert_ok(repository_delete_blob(store, &local, &digest, &err));
    assert_fails(try_add(&local, 'b', USUAL, &extra), ERR_NO_SPACE);
    assert_true(file_read_at(blob.fd, &last, 1, blob.size - 1) && last == 'a');
    blob_close(&blob);
    add(&local, 'b', USUAL);
}

static void a_manifest_holds_its_blobs_until_it_is_deleted(UNUSED void **state)
{
    struct digest blob = add(&local, 'a', 3 * USUAL), absent = add(&other, 'b', 1), one, two;
    struct tag tag;

    assert_fails(push_image("v0", &absent, 1, &one), ERR_INCOMPLETE);
    assert_fails(push_image("v0", &blob, 1, &one), ERR_INVALID);
    assert_false(repository_exists(store, &local) || has_file(&one));

    assert_ok(push_image("v1", &blob, 3 * USUAL, &one) && push_image("v2", &blob, 3 * USUAL, &two));
    assert_ok(repository_delete_manifest(store, &local, &one, &err));
    assert_fails(repository_tag(store, &local, "v1", &tag, &err), ERR_NOT_FOUND);
    assert_fails(repository_delete_blob(store, &local, &blob, &err), ERR_IN_USE);
    assert_fails(try_add(&other, 'c', USUAL, &absent), ERR_NO_SPACE);

    assert_ok(repository_delete_manifest(store, &local, &two, &err));
    add(&other, 'c', USUAL);
    assert_false(has_file(&blob) || repository_exists(store, &local));
}

static void a_blob_with_the_bytes_of_a_deleted_manifest_is_collected(UNUSED void **state)
{
    struct digest config = add(&local, 'a', 1), image;

    assert_ok(push_image("v1", &config, 1, &image));
    store_drop(&store);
    store = store_open(&(struct store_options){ folder, CAP, .upload_timeout = 0 }, &err);
    assert_ok(repository_link(store, &local, &image, &err));
    assert_ok(repository_delete_manifest(store, &local, &image, &err));

    /* A push that does not fit collects all garbage before it fails. */
    assert_fails(try_add(&other, 'b', CAP, &config), ERR_NO_SPACE);
    assert_false(has_file(&image));
}

/* Eviction lists a candidate before it checks that no push or pin has been committed since. */
static void a_pushed_blob_is_served_while_eviction_considers_it(UNUSED void **state)
{
    struct digest digest = add(&local, 'a', 100);
    struct blob_info info;

    pthread_mutex_lock(&store->lock);
    struct evicted_blob *candidate = eviction_begin(store, &digest, 100);
    pthread_mutex_unlock(&store->lock);

    bool served = use(&local, &digest) && blob_info(store, &local, &digest, &info);
    eviction_end(store, candidate, false);
    assert_ok(served);
}

static struct blob_writer *resume(uint64_t expected)
{
    uint64_t held;
    struct blob_writer *writer = blob_writer_resume(store, "key", &held, &err);

    assert_non_null(writer);
    assert_int_equal(held, expected);
    return writer;
}

static void write_partly(struct blob_writer *writer)
{
    AUTO(drop_mem) char *bytes = xalloc(5 * MIB);

    assert_ok(blob_writer_reserve(writer, 6 * MIB, &err) &&
              blob_writer_write(writer, bytes, 5 * MIB, 0, &err));
    blob_writer_checkpoint(writer, 4 * MIB);
}

static void a_blob_writer_resumes_from_its_furthest_checkpoint(UNUSED void **state)
{
    uint64_t idle = store_usage(store).used;
    struct blob_writer *writer = resume(0);

    write_partly(writer);
    blob_writer_drop(&writer);
    assert_in_range(store_usage(store).used - idle, 4 * MIB, 4 * MIB + 64 * KIB);

    writer = resume(4 * MIB);
    blob_writer_checkpoint(writer, 2 * MIB);
    blob_writer_drop(&writer);
    assert_ok(reopen(CAP));

    writer = resume(4 * MIB);
    blob_writer_checkpoint(writer, 0);
    blob_writer_drop(&writer);
    assert_int_equal(store_usage(store).used, idle);
}

static void a_parked_download_is_deleted_for_a_push(UNUSED void **state)
{
    struct blob_writer *writer = resume(0);

    write_partly(writer);
    blob_writer_drop(&writer);
    add(&local, 'a', 3 * USUAL);
    writer = resume(0);
    blob_writer_drop(&writer);
}

static void a_damaged_pushed_blob_is_quarantined_and_a_push_repairs_it(UNUSED void **state)
{
    struct digest digest = add(&local, 'a', 100), image;
    AUTO(drop_str) char *aside = xformat("aside/%s", digest_text(&digest).text + 7);

    assert_ok(push_image("v1", &digest, 100, &image));
    assert_int_equal(truncate(file_of(&digest).text, 99), 0);
    assert_fails(use(&local, &digest), ERR_NOT_FOUND);
    check_holds("a short file", error_message(&err).text, "push it again");
    assert_int_equal(access(in_folder(aside).text, F_OK), 0);
    assert_fails(push_image("v2", &digest, 100, &image), ERR_INCOMPLETE);

    add(&local, 'a', 100);
    assert_ok(use(&local, &digest));
    assert_fails(repository_delete_blob(store, &local, &digest, &err), ERR_IN_USE);
}

static bool go_on(UNUSED void *arg, UNUSED const struct scrub_report *so_far,
                  UNUSED const struct error *problem)
{
    return true;
}

static void a_scrub_finds_a_flipped_bit_and_keeps_to_its_rate(UNUSED void **state)
{
    struct digest sound = add(&cached, 'a', MIB), flipped = add(&cached, 'b', MIB);
    struct scrub_report report;
    int64_t started = clock_ms();

    flip_bit(file_of(&flipped).text, MIB / 2);
    assert_ok(store_scrub(store, 20 * MIB, go_on, NULL, &report, &err));
    assert_true(clock_ms() - started >= 95);
    assert_true(report.blobs == 2 && report.bytes == 2 * MIB && report.damaged == 1);
    assert_true(has_file(&sound) && !has_file(&flipped));
}

/* The size is in the blob's record, beside the counts that protect it from eviction. */
static void a_flipped_bit_in_a_record_stops_the_start(UNUSED void **state)
{
    const uint64_t size = 0x12345;
    struct digest digest = add(&local, 'a', size);
    AUTO(buf_drop) struct buf index = { 0 };

    store_drop(&store);
    assert_ok(file_read(in_folder("index/data.mdb").text, MIB, &index, &err));
    const char *record = memmem(index.data, index.length, &size, sizeof size);
    assert_non_null(record);
    flip_bit(in_folder("index/data.mdb").text, (uint64_t)(record - index.data) + 20);

    assert_fails(reopen(CAP), ERR_IO);
    check_holds("a flipped count", error_message(&err).text, "is damaged. Nothing was deleted");
    assert_true(has_file(&digest));
}

static void an_index_that_was_never_finished_is_made_again(UNUSED void **state)
{
    store_drop(&store);
    assert_int_equal(truncate(in_folder("index/data.mdb").text, 4096), 0);
    assert_ok(reopen(CAP));
    add(&local, 'a', 1);
}

static void a_folder_has_one_owner(UNUSED void **state)
{
    assert_fails(store_open(&(struct store_options){ folder, CAP, HOUR, 0 }, &err), ERR_IN_USE);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_blob_is_found_only_through_its_repositories),
        TEST(the_least_recently_used_goes_even_across_a_restart),
        TEST(pushed_pinned_and_leased_blobs_stay),
        TEST(nothing_is_evicted_for_what_cannot_fit),
        TEST(nothing_is_evicted_if_the_rest_is_leased),
        TEST(an_eviction_counts_before_it_is_committed),
        TEST(a_blob_is_named_while_any_cached_manifest_names_it),
        TEST(a_shared_blob_is_served_at_once_and_after_a_restart),
        TEST(answers_are_bounded_and_a_pinned_image_keeps_its_own),
        TEST(a_deleted_blob_counts_until_it_is_closed),
        TEST(a_manifest_holds_its_blobs_until_it_is_deleted),
        TEST(a_blob_with_the_bytes_of_a_deleted_manifest_is_collected),
        TEST(a_pushed_blob_is_served_while_eviction_considers_it),
        TEST(a_blob_writer_resumes_from_its_furthest_checkpoint),
        TEST(a_parked_download_is_deleted_for_a_push),
        TEST(a_damaged_pushed_blob_is_quarantined_and_a_push_repairs_it),
        TEST(a_scrub_finds_a_flipped_bit_and_keeps_to_its_rate),
        TEST(a_flipped_bit_in_a_record_stops_the_start),
        TEST(an_index_that_was_never_finished_is_made_again),
        TEST(a_folder_has_one_owner),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
