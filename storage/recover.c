#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/log.h"
#include "storage/evicted.h"
#include "storage/links.h"
#include "storage/partial_files.h"
#include "storage/quarantine.h"
#include "storage/recover.h"

/* Room for the CA, keys, the lock, new entries of dns-cache, and for tmp/ itself to grow. */
#define SMALL_FILES (96 * KIB)

struct recovery {
    struct store *store;
    struct txn txn;
    struct error *err;
    bool failed;
    enum digest_algorithm algorithm;
    uint64_t files, bytes;
};

typedef void visitor(struct recovery *recovery, const char *path, const char *name);

static void each_file(struct recovery *recovery, const char *folder, visitor *visit)
{
    int fd = openat(recovery->store->folder_fd, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : must(fdopendir(fd));

    if (!listing) {
        if (errno != ENOENT && errno != ENOTDIR)
            recovery->failed = !fail_errno(recovery->err, "listing %s", folder);
        return;
    }
    for (const struct dirent *entry; !recovery->failed && (entry = readdir(listing));) {
        char path[512];

        if (text_equal(entry->d_name, ".") || text_equal(entry->d_name, ".."))
            continue;
        snprintf(path, sizeof path, "%s/%s", folder, entry->d_name);
        visit(recovery, path, entry->d_name);
    }
    closedir(listing);
}

static void each_shard(struct recovery *recovery, visitor *visit)
{
    for (int algorithm = DIGEST_SHA256; algorithm <= DIGEST_SHA512; algorithm++) {
        AUTO(drop_str) char *folder = xformat("blobs/%s", digest_algorithm_name(algorithm));

        recovery->algorithm = algorithm;
        each_file(recovery, folder, visit);
    }
}

static void count_file(struct recovery *recovery, UNUSED const char *path, UNUSED const char *name)
{
    recovery->files++;
}

static void count_shard(struct recovery *recovery, const char *path, UNUSED const char *name)
{
    each_file(recovery, path, count_file);
}

bool recover_has_blobs(struct store *store)
{
    struct error ignored;
    struct recovery recovery = { .store = store, .err = &ignored };

    each_shard(&recovery, count_shard);
    return recovery.files > 0 || recovery.failed;
}

static bool is_indexed(struct recovery *recovery, const struct digest *digest)
{
    struct blob_record record;

    if (record_get(&recovery->txn, digest, &record))
        return true;
    recovery->failed = !txn_ok(&recovery->txn, recovery->err);
    return recovery->failed;
}

/* Whether the process died after evicting the file and before committing that. */
static bool was_evicted(struct recovery *recovery, const struct digest *digest)
{
    struct store *store = recovery->store;
    struct blob_record record;

    if (!record_get(&recovery->txn, digest, &record) || record.keeps ||
        faccessat(store->folder_fd, blob_path(digest).text, F_OK, 0) == 0 || errno != ENOENT)
        return false;
    struct evicted_blob *blob = eviction_begin(store, digest, record.size);
    if (blob)
        eviction_end(store, blob, true);
    return true;
}

static void clear_temporary(struct recovery *recovery, const char *path, const char *name)
{
    struct store *store = recovery->store;
    struct digest_text text;
    struct digest digest;
    struct error ignored;

    TEXT_COPY(text.text, name);
    text.text[strcspn(text.text, ".")] = '\0';

    bool marker = text_ends_with(name, MOVING_SUFFIX) && digest_parse(text.text, &digest, &ignored);
    if (marker ? was_evicted(recovery, &digest) : partial_files_adopt(store, name))
        return;

    /* The process died while adding or removing this blob, so an unindexed file is a leftover. */
    if (marker && !is_indexed(recovery, &digest))
        unlinkat(store->folder_fd, blob_path(&digest).text, 0);
    if (!recovery->failed)
        unlinkat(store->folder_fd, path, 0);
}

/* Any other unindexed file means an index older than the blobs, and may be the only copy of
 * something pushed: it is never deleted. */
static void check_blob(struct recovery *recovery, const char *path, const char *name)
{
    AUTO(drop_str) char *text = xformat("%s:%s", digest_algorithm_name(recovery->algorithm), name);
    struct digest digest;
    struct error ignored;

    if (digest_parse(text, &digest, &ignored) && is_indexed(recovery, &digest)) {
        recovery->files++;
        return;
    }
    recovery->failed = !quarantine_file(recovery->store, path, recovery->err);
}

static void check_shard(struct recovery *recovery, const char *path, UNUSED const char *name)
{
    recovery->store->overhead += space_charge(1);
    each_file(recovery, path, check_blob);
}

static void charge_quarantined(struct recovery *recovery, const char *path, UNUSED const char *name)
{
    recovery->bytes += file_charge(recovery->store, path);
    recovery->files++;
}

uint64_t recover_measure_quarantine(struct store *store)
{
    struct error ignored;
    struct recovery recovery = { .store = store, .err = &ignored };

    each_file(&recovery, QUARANTINE_FOLDER, charge_quarantined);
    LOCKED(&store->lock);
    store->quarantined = recovery.bytes;
    return recovery.files;
}

bool recover_files(struct store *store, struct error *err)
{
    struct recovery recovery = { .store = store, .err = err };

    recovery.txn = txn_read(store->index);
    txn_get_record(&recovery.txn, T_META, key_text(NULL, "totals"), &store->totals,
                   sizeof store->totals);
    store->overhead = SMALL_FILES + 2 * file_charge(store, "dns-cache"); /* and its next copy */
    each_file(&recovery, TMP_FOLDER, clear_temporary);
    each_shard(&recovery, check_shard);
    store->blobs_lost = recovery.files + store->evicted.count < store->totals.blobs;

    bool ok = !recovery.failed && txn_ok(&recovery.txn, err);
    txn_drop(&recovery.txn);

    uint64_t quarantined = recover_measure_quarantine(store);
    if (quarantined > 0)
        log_printf(LOG_WARN,
                   "%s/" QUARANTINE_FOLDER " holds %" PRIu64
                   " damaged or unindexed files, which count "
                   "against max_size; delete them when you are sure that nobody needs them",
                   store->options.path, quarantined);
    return ok;
}
