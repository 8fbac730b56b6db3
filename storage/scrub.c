#include <errno.h>
#include <fcntl.h>

#include "common/log.h"
#include "storage/blob.h"
#include "storage/change.h"
#include "storage/evicted.h"
#include "storage/quarantine.h"
#include "storage/scrub.h"

#define STEP (4 * MIB)
#define MISSING_BATCH 256
#define FIRST_PASS_DELAY (10 * MINUTE) /* a start is when clients need the disk most */
#define PASS_INTERVAL (24 * HOUR * 7)
#define SAVE_INTERVAL (10 * MINUTE)

/* Kept in the index, so that a server that restarts often still reaches every file. */
struct scrub_position {
    int64_t next_pass; /* clock_wall_ms() */
    struct digest last;
} __attribute__((packed));

struct scrub {
    struct store *store;
    uint64_t rate;
    struct digest last;
    struct scrub_report report;
    int64_t sleep_due; /* microseconds to sleep in order to keep to the rate */
};

/* False when the store is closing. */
static bool pace(struct scrub *scrub, uint64_t bytes)
{
    scrub->sleep_due += scrub->rate ? (int64_t)(space_charge(bytes) * 1000000 / scrub->rate) : 0;

    int64_t pause = scrub->sleep_due / 1000;
    scrub->sleep_due %= 1000;
    return pause ? latch_sleep(&scrub->store->closing, pause) : !scrub->store->closing.raised;
}

static bool next_blob(struct scrub *scrub, uint64_t *size, bool *found, struct error *err)
{
    struct key at = scrub->last.algorithm ? key_digest(NULL, &scrub->last) : (struct key){ 0 };
    struct blob_record record = { 0 };

    AUTO(txn_drop) struct txn txn = txn_read(scrub->store->index);
    *found = txn_next(&txn, T_BLOBS, (struct key){ 0 }, &at, NULL);
    if (*found) {
        key_read_digest(&at, 0, &scrub->last);
        *found = record_get(&txn, &scrub->last, &record);
    }
    *size = record.size;
    return txn_ok(&txn, err);
}

/* False with the problem in `err`. True if the blob is intact or the scrub was interrupted. */
static bool check_file(struct scrub *scrub, uint64_t size, struct error *err)
{
    const struct digest *digest = &scrub->last;
    struct store *store = scrub->store;
    AUTO(drop_fd) int fd = file_open_untouched(store->folder_fd, blob_path(digest).text, 0);
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);

    if (fd < 0 && errno != ENOENT)
        return fail_errno(err, "opening %s", blob_path(digest).text);
    if (fd < 0 || !blob_file_is_whole(store, digest, size))
        return blob_quarantine(store, digest, fd, fd < 0 ? "has vanished" : "has the wrong size",
                               true, err);

    posix_fadvise(fd, 0, 0, POSIX_FADV_NOREUSE);
    for (uint64_t offset = 0; offset < size; offset += STEP) {
        if (!hasher_add_file(hasher, fd, offset, MIN(STEP, size - offset), err))
            return blob_quarantine(store, digest, fd, "cannot be read", true, err);
        if (!pace(scrub, MIN(STEP, size - offset)))
            return true;
    }

    struct digest actual = hasher_result(hasher);
    return digest_equal(&actual, digest) ||
           blob_quarantine(store, digest, fd, "does not match its digest", true, err);
}

/* Being a reader prevents eviction, so a missing file really has vanished. */
static bool check_blob(struct scrub *scrub, struct error *err)
{
    struct blob_info info;

    readers_enter(scrub->store, &scrub->last);
    bool sound =
        !blob_info(scrub->store, NULL, &scrub->last, &info) || check_file(scrub, info.size, err);
    readers_leave(scrub->store, &scrub->last);
    return sound;
}

bool store_check_blob(struct store *store, const struct digest *digest, struct error *err)
{
    return check_blob(&(struct scrub){ .store = store, .last = *digest }, err);
}

static bool run(struct scrub *scrub, scrub_progress *progress, void *arg, struct error *err)
{
    struct store *store = scrub->store;

    while (!store->closing.raised) {
        struct error problem;
        uint64_t size;
        bool found;

        if (!next_blob(scrub, &size, &found, err))
            return false;
        if (!found)
            return true;

        bool sound = check_blob(scrub, &problem);
        scrub->report.blobs++;
        scrub->report.bytes += size;
        scrub->report.damaged += !sound;
        if (!progress(arg, &scrub->report, sound ? NULL : &problem))
            break;
    }
    return fail(err, ERR_BUSY, "the check was stopped before its end");
}

bool store_scrub(struct store *store, uint64_t rate, scrub_progress *progress, void *arg,
                 struct scrub_report *out, struct error *err)
{
    struct scrub scrub = { .store = store, .rate = rate };
    bool ok = run(&scrub, progress, arg, err);

    *out = scrub.report;
    return ok;
}

void scrub_missing_files(struct store *store)
{
    struct key at = { 0 };
    uint64_t cached = 0, kept = 0;
    struct error ignored; /* an entry that stays is dropped when it is next used or evicted */

    for (bool more = true; more && !store->closing.raised;) {
        AUTO(change_drop) struct change change = { 0 };
        struct blob_record record;
        struct digest digest;

        change_begin(store, &change);
        for (size_t i = 0; i < MISSING_BATCH &&
                           (more = txn_next(&change.txn, T_BLOBS, (struct key){ 0 }, &at, NULL));
             i++) {
            key_read_digest(&at, 0, &digest);
            if (!record_get(&change.txn, &digest, &record) ||
                blob_file_is_whole(store, &digest, record.size) || is_evicted(store, &digest))
                continue;
            kept += record.keeps > 0;
            if (!record.keeps)
                record_evict(&change, &digest);
        }
        cached += change.removal_count;
        if (change.removal_count)
            change_commit(&change, &ignored);
    }
    log_event(kept ? LOG_ERROR : LOG_WARN,
              "stored files were deleted; cached ones will be fetched again, and pushed ones must "
              "be pushed again or restored to blobs/ from a backup",
              LOG_NUM("cached", cached), LOG_NUM("pushed_or_pinned", kept));
}

static void save_position(struct store *store, const struct scrub_position *position)
{
    AUTO(change_drop) struct change change = { 0 };
    struct error ignored; /* at worst, some files are checked twice */

    change_begin(store, &change);
    txn_put(&change.txn, T_META, key_text(NULL, "scrub"), position, sizeof *position);
    change_commit(&change, &ignored);
}

static struct scrub_position load_position(struct store *store)
{
    struct scrub_position position = { 0 };

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    txn_get_record(&txn, T_META, key_text(NULL, "scrub"), &position, sizeof position);
    return position;
}

static bool until_deadline(void *deadline, UNUSED const struct scrub_report *so_far,
                           UNUSED const struct error *problem)
{
    return clock_ms() < *(int64_t *)deadline;
}

void scrub_main(void *arg)
{
    struct store *store = arg;
    struct scrub_position position = load_position(store);
    struct scrub scrub = { .store = store,
                           .rate = store->options.scrub_rate,
                           .last = position.last };
    int64_t pause = MIN(MAX(position.next_pass - clock_wall_ms(), FIRST_PASS_DELAY), PASS_INTERVAL);

    thread_lower_priority();
    while (latch_sleep(&store->closing, pause)) {
        int64_t deadline = clock_ms() + SAVE_INTERVAL;
        struct error err;
        bool finished = run(&scrub, until_deadline, &deadline, &err);

        if (store->closing.raised)
            return;
        if (finished) {
            log_event(LOG_INFO, "scrub finished", LOG_NUM("blobs", scrub.report.blobs),
                      LOG_NUM("damaged", scrub.report.damaged));
            scrub = (struct scrub){ .store = store, .rate = scrub.rate };
        }
        pause = finished ? PASS_INTERVAL : SECOND;
        save_position(store, &(struct scrub_position){ clock_wall_ms() + pause, scrub.last });
    }
}
