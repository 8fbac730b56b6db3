#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/encoding.h"
#include "storage/draft_private.h"

#define GROWTH_STEP (8 * MIB)
#define CHECKPOINT_STEP (4 * MIB)

struct path draft_path(const char *name, const char *suffix)
{
    struct path path;

    snprintf(path.text, sizeof path.text, TMP_FOLDER "/%s%s", name, suffix);
    return path;
}

/* Tries again after making tmp/ anew, or after evicting to free an inode. */
static int create_file(struct store *store, const char *path, struct error *err)
{
    const int flags = O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC;
    int fd = openat(store->folder_fd, path, flags, 0600);
    bool full = errno == ENOSPC;
    bool misplaced = errno == ENOENT || errno == ENOTDIR || errno == EACCES;

    if (fd < 0 && (full || misplaced)) {
        if (full ? !space_keep_inodes(store, err) : !folder_repair(store, err))
            return -1;
        fd = openat(store->folder_fd, path, flags, 0600);
    }
    if (fd < 0)
        error_set_errno(err, "creating a file in %s/" TMP_FOLDER, store->options.path);
    return fd;
}

struct draft *draft_open(struct store *store, const char *name, bool exists, uint64_t held,
                         struct error *err)
{
    struct path path = draft_path(name, PART_SUFFIX);

    if (!folder_ok(store, err) && !folder_repair(store, err))
        return NULL;

    int fd = exists ? openat(store->folder_fd, path.text, O_RDWR | O_CLOEXEC)
                    : create_file(store, path.text, err);
    if (fd < 0 && exists)
        error_set_errno(err, "opening %s", path.text);
    if (fd < 0)
        return NULL;

    struct draft *draft = xalloc(sizeof *draft);
    *draft = (struct draft){
        .store = store, .fd = fd, .capacity = held, .extent = held, .flushed = held, .held = held
    };
    TEXT_COPY(draft->name, name);
    return draft;
}

struct draft *draft_new(struct store *store, const struct repo *repo, struct error *err)
{
    uint8_t id[DRAFT_NAME_SIZE / 2];
    char name[DRAFT_NAME_SIZE];

    random_bytes(id, sizeof id);
    hex_encode(name, id, sizeof id);

    struct draft *draft = draft_open(store, name, false, 0, err);
    if (draft && repo && repo_is_local(repo))
        draft->repo = *repo;
    return draft;
}

static bool fail_tampered(struct draft *draft, const char *what, struct error *err)
{
    draft->spent = true;
    return fail(err, ERR_IO,
                "the temporary file %s/%s was %s by another program; nothing was stored",
                draft->store->options.path, draft_path(draft->name, PART_SUFFIX).text, what);
}

bool draft_check_file(struct draft *draft, struct error *err)
{
    uint64_t extent = draft->extent; /* read first, since other threads may be extending both */
    struct stat st;

    if (draft->spent)
        return fail(err, ERR_IO, "an earlier write to %s was lost", draft->store->options.path);
    if (fstat(draft->fd, &st) < 0)
        return fail_errno(err, "checking a file in %s", draft->store->options.path);
    if (st.st_nlink == 0)
        return fail_tampered(draft, "deleted or replaced", err);
    return (uint64_t)st.st_size >= extent || fail_tampered(draft, "truncated", err);
}

static uint64_t charge_for(const struct draft *draft, uint64_t size)
{
    return draft->kind == DRAFT_PLAIN ? space_charge(size) : resumable_charge(size);
}

static struct space_request request_for(struct draft *draft, uint64_t size)
{
    uint64_t charge = charge_for(draft, size);

    return (struct space_request){
        .charge = charge - MIN(charge, draft->charge),
        .promised = &draft->promised,
        .for_push = *draft->repo.name,
    };
}

static bool grow(struct draft *draft, uint64_t size, bool may_evict, struct error *err)
{
    struct space_request request = request_for(draft, size);

    if (request.charge && !(may_evict ? space_take(draft->store, &request, err)
                                      : space_take_free(draft->store, &request)))
        return false;
    draft->charge += request.charge;

    /* Allocating now keeps the file in one piece, and shows the next reservation what is left. */
    if (size > draft->capacity &&
        fallocate(draft->fd, FALLOC_FL_KEEP_SIZE, (off_t)draft->capacity,
                  (off_t)(size - draft->capacity)) < 0 &&
        errno != EOPNOTSUPP && errno != EINTR)
        return fail_errno(err, "allocating %s in %s", human_size(size).text,
                          draft->store->options.path);
    draft->capacity = MAX(draft->capacity, size);
    return true;
}

bool draft_reserve(struct draft *draft, uint64_t size, struct error *err)
{
    return grow(draft, size, true, err);
}

bool draft_expect(struct draft *draft, uint64_t size, struct error *err)
{
    if (grow(draft, size, false, err))
        return true;

    struct space_request request = request_for(draft, size);
    return space_promise(draft->store, &request, err);
}

bool draft_trim(struct draft *draft, uint64_t size, struct error *err)
{
    uint64_t charge = MIN(draft->charge, charge_for(draft, size));

    /* Without the check, ftruncate would fill a truncated file up with zeros. */
    if (!draft_check_file(draft, err))
        return false;
    draft->extent = size;
    if (ftruncate(draft->fd, (off_t)size) < 0)
        return fail_errno(err, "truncating a file in %s", draft->store->options.path);
    space_release(draft->store, draft->charge - charge);
    space_withdraw(draft->store, &draft->promised);
    draft->charge = charge;
    draft->capacity = size;
    draft->flushed = MIN(draft->flushed, size);
    return true;
}

bool draft_write(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                 struct error *err)
{
    if (*draft->repo.name)
        activity_note_upload(draft->store, &draft->repo);
    if (!draft_check_file(draft, err))
        return false;
    if (!file_write_at(draft->fd, bytes, length, offset))
        return fail_errno(err, "writing to %s", draft->store->options.path);

    uint64_t extent = draft->extent;
    while (length && extent < offset + length &&
           !atomic_compare_exchange_weak(&draft->extent, &extent, offset + length))
        continue;
    return true;
}

bool draft_append(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                  struct error *err)
{
    uint64_t end = offset + length;

    /* Ahead by an eighth, so that small content holds little room and large asks seldom. */
    if (end > draft->capacity && !grow(draft, end + MIN(end / 8, GROWTH_STEP), false, err) &&
        !grow(draft, end, true, err))
        return false;
    return draft_write(draft, bytes, length, offset, err);
}

int draft_fd(const struct draft *draft)
{
    return draft->fd;
}

void draft_checkpoint(struct draft *draft, uint64_t held)
{
    /* What was resumed stays final while the caller reads through it again. */
    if (draft->kind == DRAFT_DOWNLOAD)
        draft->held = held ? MAX(draft->held, held) : 0;
    if (held < draft->flushed + CHECKPOINT_STEP)
        return;

    /* Writing back early leaves the final fsync little to do, and few dirty pages at any time. */
    sync_file_range(draft->fd, (off_t)draft->flushed, (off_t)(held - draft->flushed),
                    SYNC_FILE_RANGE_WRITE);
    draft->flushed = held;
    if (draft->kind == DRAFT_DOWNLOAD)
        resumable_checkpoint(draft);
}

/* Hashes the file again if there is any doubt. A hole is what a truncation leaves that came between
 * a write and the check before it. */
static bool check_content(struct draft *draft, const struct digest *digest, uint64_t size,
                          struct error *err)
{
    off_t hole = lseek(draft->fd, 0, SEEK_HOLE);

    if (!draft->unverified && (hole < 0 || (uint64_t)hole >= size))
        return true;

    AUTO(hasher_drop) struct hasher *hasher = hasher_new(digest->algorithm);
    if (!hasher_add_file(hasher, draft->fd, 0, size, err))
        return false;

    struct digest actual = hasher_result(hasher);
    return digest_equal(&actual, digest) ||
           fail(err, ERR_DIGEST,
                "the received file (%s) hashes to %s, not to %s; nothing was stored",
                human_size(size).text, digest_text(&actual).text, digest_text(digest).text);
}

/* Creates the blob's folder if this is its first, durably. */
static bool make_shard(struct store *store, const struct digest *digest, struct error *err)
{
    struct path path = blob_path(digest);
    char *shard = dirname(path.text);

    if (mkdirat(store->folder_fd, shard, 0700) < 0)
        return errno == EEXIST || fail_errno(err, "creating %s", shard);

    struct path parent = path;
    if (!file_sync_folder(store->folder_fd, dirname(parent.text), err)) {
        unlinkat(store->folder_fd, shard, AT_REMOVEDIR);
        return false;
    }
    LOCKED(&store->lock);
    store->overhead += space_charge(1);
    return true;
}

/* Renames over any stored copy, which mends one that was damaged unnoticed. */
static bool move_into_place(struct draft *draft, const struct digest *digest, struct error *err)
{
    struct store *store = draft->store;
    struct path path = blob_path(digest);

    if (!draft_check_file(draft, err))
        return false;
    if (!file_is_at(draft->fd, store->folder_fd, draft_path(draft->name, PART_SUFFIX).text))
        return fail_tampered(draft, "moved", err);
    if (!make_shard(store, digest, err))
        return false;
    if (!marker_set(store, digest) ||
        renameat(store->folder_fd, draft_path(draft->name, PART_SUFFIX).text, store->folder_fd,
                 path.text) < 0)
        return fail_errno(err, "moving a file to %s", path.text);
    draft->spent = true;
    if (draft->marked)
        unlinkat(store->folder_fd, draft_path(draft->name, MARK_SUFFIX).text, 0);
    return file_sync_folder(store->folder_fd, dirname(path.text), err);
}

bool draft_commit(struct draft *draft, const struct digest *digest, uint64_t size,
                  draft_enter *enter, const void *arg, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct store *store = draft->store;
    struct blob_record old = { 0 };

    draft->held = 0;
    if (!draft_reserve(draft, size, err) || !draft_trim(draft, size, err))
        return false;
    if (fsync(draft->fd) < 0)
        return fail_errno(err, "syncing a file in %s", store->options.path);
    if (!check_content(draft, digest, size, err) || !change_begin_growing(store, &change, err))
        return false;

    bool replaces = record_secure(&change, digest, &old);
    struct blob_record new = { size, MAX(old.last_use, clock_wall_us()), old.links, old.keeps };

    record_replace(&change, digest, replaces ? &old : NULL, &new);
    if (!enter(&change, arg, err) || !txn_ok(&change.txn, err))
        return false;

    change.transfer = draft->charge;
    bool ok = move_into_place(draft, digest, err);
    if (replaces && file_is_at(draft->fd, store->folder_fd, blob_path(digest).text)) {
        LOCKED(&store->lock);
        readers_outlive(store, digest, space_charge(size));
    }
    ok = ok && change_commit(&change, err);
    if (!ok && !replaces)
        unlinkat(store->folder_fd, blob_path(digest).text, 0);
    marker_clear(store, digest);
    if (!ok)
        return false;

    draft->charge = 0;
    draft->digest = *digest;
    readers_enter(store, digest);
    return true;
}

struct new_blob {
    const struct repo *repo;
    const struct digest *digest;
};

static bool enter_blob(struct change *change, const void *arg, UNUSED struct error *err)
{
    const struct new_blob *blob = arg;

    link_add_blob(change, blob->repo, blob->digest);
    return true;
}

bool draft_publish(struct draft *draft, const struct repo *repo, const struct digest *digest,
                   uint64_t size, struct error *err)
{
    return draft_commit(draft, digest, size, enter_blob, &(struct new_blob){ repo, digest }, err);
}

void draft_drop(struct draft **pointer)
{
    AUTO(drop_mem) struct draft *draft = TAKE(*pointer);

    if (!draft)
        return;
    space_withdraw(draft->store, &draft->promised);
    if (draft->kind != DRAFT_PLAIN) {
        resumable_close(draft);
    } else {
        drop_fd(&draft->fd);
        if (!draft->digest.algorithm)
            unlinkat(draft->store->folder_fd, draft_path(draft->name, PART_SUFFIX).text, 0);
        space_release(draft->store, draft->charge);
    }
    if (draft->digest.algorithm)
        readers_leave(draft->store, &draft->digest);
}
