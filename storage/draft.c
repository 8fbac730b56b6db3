#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/encoding.h"
#include "common/file.h"
#include "storage/private.h"

#define GROWTH_STEP (8 * MIB)
#define CHECKPOINT_STEP (4 * MIB)
#define SYNC_INTERVAL (30 * SECOND)

/* A client that retries can be back before the draft that failed it has been parked. */
#define HANDOVER_PATIENCE (2 * SECOND)

#define NAME_SIZE 33 /* 16 bytes in hex */
#define PART_SUFFIX ".part"
#define MARK_SUFFIX ".mark"

/* The file NAME.mark, which says how much of NAME.part is worth keeping. What was written survives
 * the death of the process, but only what was synced survives the machine's. */
struct mark {
    uint64_t written, synced;
    char boot_id[40];
};

/* An entry of store->drafts: a resumable draft that is open, or parked with `held` bytes. */
struct resumable {
    bool open;
    uint64_t held;
    int64_t parked_at;
};

struct draft {
    struct store *store;
    struct repo repo; /* the local repository that it is being pushed to, or { 0 } */
    char name[NAME_SIZE];
    int fd, mark_fd;
    bool resumable;
    uint64_t capacity, charge;
    uint64_t held;
    struct mark mark;
    int64_t synced_at;
    bool spent; /* the file has left tmp/ or lost a write: it cannot be published or parked */
    struct digest digest; /* set once the draft counts as a reader of it */
};

static struct path tmp_path(const char *name, const char *suffix)
{
    struct path path;

    snprintf(path.text, sizeof path.text, TMP_FOLDER "/%s%s", name, suffix);
    return path;
}

static void read_boot_id(struct mark *mark)
{
    AUTO(buf_drop) struct buf id = { 0 };
    struct error ignored;

    if (file_read("/proc/sys/kernel/random/boot_id", sizeof mark->boot_id, &id, &ignored))
        TEXT_COPY(mark->boot_id, id.data);
}

static uint64_t parked_charge(uint64_t held)
{
    return space_charge(held) + space_charge(sizeof(struct mark));
}

static void remove_files(struct store *store, const char *name)
{
    unlinkat(store->folder_fd, tmp_path(name, MARK_SUFFIX).text, 0);
    unlinkat(store->folder_fd, tmp_path(name, PART_SUFFIX).text, 0);
}

/* Creates the file, unless it has `held` bytes already. */
static struct draft *open_draft(struct store *store, const char *name, uint64_t held,
                                struct error *err)
{
    struct draft *draft = xalloc(sizeof *draft);

    *draft = (struct draft){ .store = store, .mark_fd = -1, .capacity = held, .held = held };
    TEXT_COPY(draft->name, name);
    draft->fd = openat(store->folder_fd, tmp_path(name, PART_SUFFIX).text,
                       O_RDWR | O_CLOEXEC | (held ? 0 : O_CREAT | O_TRUNC), 0600);
    if (draft->fd >= 0)
        return draft;
    error_set_errno(err, "creating a file in %s/" TMP_FOLDER, store->options.path);
    free(draft);
    return NULL;
}

struct draft *draft_new(struct store *store, const struct repo *repo, struct error *err)
{
    uint8_t id[NAME_SIZE / 2];
    char name[NAME_SIZE];

    random_bytes(id, sizeof id);
    hex_encode(name, id, sizeof id);

    struct draft *draft = open_draft(store, name, 0, err);
    if (draft && repo && repo_is_local(repo))
        draft->repo = *repo;
    return draft;
}

/* False if a draft of this name stays open for `patience`. */
static bool claim(struct store *store, const char *name, int64_t patience, uint64_t *held)
{
    int64_t deadline = clock_ms() + patience;
    struct resumable *entry;

    LOCKED(&store->lock);
    while ((entry = table_get(&store->drafts, name)) && entry->open)
        if (!cond_wait_until(&store->draft_closed, &store->lock, deadline))
            return false;
    if (!entry) {
        entry = xalloc(sizeof *entry);
        table_put(&store->drafts, name, entry);
    }
    entry->open = true;
    *held = entry->held;
    return true;
}

/* Ends a claim that had `charge` reserved, parking `held` bytes or, with 0, nothing. */
static void unclaim(struct store *store, const char *name, uint64_t charge, uint64_t held)
{
    if (!held)
        remove_files(store, name);

    LOCKED(&store->lock);
    pthread_cond_broadcast(&store->draft_closed);
    store->reserved -= charge;
    if (!held) {
        free(table_remove(&store->drafts, name));
        return;
    }
    *(struct resumable *)table_get(&store->drafts, name) =
        (struct resumable){ .held = held, .parked_at = clock_ms() };
    store->reserved += parked_charge(held);
}

struct draft *draft_resume(struct store *store, const char *key, uint64_t *held, struct error *err)
{
    struct digest hash = digest_of(DIGEST_SHA256, key, strlen(key));
    char name[NAME_SIZE];

    *held = 0;
    hex_encode(name, hash.bytes, NAME_SIZE / 2);
    if (!claim(store, name, HANDOVER_PATIENCE, held))
        return draft_new(store, NULL, err);

    uint64_t charge = *held ? parked_charge(*held) : 0;
    struct draft *draft = open_draft(store, name, *held, err);
    if (!draft) {
        unclaim(store, name, charge, 0);
        *held = 0;
        return draft_new(store, NULL, err);
    }
    draft->resumable = true;
    draft->charge = charge;
    draft->mark.written = *held;
    draft->synced_at = clock_ms();
    return draft;
}

static uint64_t charge_for(const struct draft *draft, uint64_t size)
{
    return draft->resumable ? parked_charge(size) : space_charge(size);
}

bool draft_reserve(struct draft *draft, uint64_t size, struct error *err)
{
    uint64_t charge = charge_for(draft, size);

    if (charge > draft->charge) {
        if (!space_reserve(draft->store, charge - draft->charge, err))
            return false;
        draft->charge = charge;
    }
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

bool draft_trim(struct draft *draft, uint64_t size, struct error *err)
{
    uint64_t charge = MIN(draft->charge, charge_for(draft, size));

    if (ftruncate(draft->fd, (off_t)size) < 0)
        return fail_errno(err, "truncating a file in %s", draft->store->options.path);
    space_release(draft->store, draft->charge - charge);
    draft->charge = charge;
    draft->capacity = size;
    draft->mark.written = MIN(draft->mark.written, size);
    return true;
}

bool draft_write(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                 struct error *err)
{
    if (*draft->repo.name)
        activity_note_upload(draft->store, &draft->repo);
    return file_write_at(draft->fd, bytes, length, offset) ||
           fail_errno(err, "writing to %s", draft->store->options.path);
}

bool draft_append(struct draft *draft, const void *bytes, size_t length, uint64_t offset,
                  struct error *err)
{
    uint64_t end = offset + length;

    /* Ahead by an eighth, so that small content holds little room and large asks seldom. */
    if (end > draft->capacity && !draft_reserve(draft, end + MIN(end / 8, GROWTH_STEP), err) &&
        !draft_reserve(draft, end, err))
        return false;
    return draft_write(draft, bytes, length, offset, err);
}

int draft_fd(const struct draft *draft)
{
    return draft->fd;
}

/* Failing here loses only the chance to resume. */
static void write_mark(struct draft *draft, bool sync)
{
    if (sync && fdatasync(draft->fd) < 0) {
        /* The kernel reports a lost write once: this file can no longer be published safely. */
        draft->spent = true;
        return;
    }
    if (sync) {
        draft->mark.synced = draft->held;
        draft->synced_at = clock_ms();
    }
    if (draft->mark_fd < 0) {
        read_boot_id(&draft->mark);
        draft->mark_fd = openat(draft->store->folder_fd, tmp_path(draft->name, MARK_SUFFIX).text,
                                O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    }
    file_write_at(draft->mark_fd, &draft->mark, sizeof draft->mark, 0);
}

void draft_checkpoint(struct draft *draft, uint64_t held)
{
    /* What was resumed stays final while the caller reads through it again. */
    draft->held = held ? MAX(draft->held, held) : 0;
    if (held < draft->mark.written + CHECKPOINT_STEP)
        return;

    /* Writing back early leaves the final fsync little to do, and few dirty pages at any time. */
    sync_file_range(draft->fd, (off_t)draft->mark.written, (off_t)(held - draft->mark.written),
                    SYNC_FILE_RANGE_WRITE);
    draft->mark.written = held;
    if (draft->resumable)
        write_mark(draft, clock_ms() - draft->synced_at > SYNC_INTERVAL);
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

    if (!make_shard(store, digest, err))
        return false;
    if (!marker_set(store, digest) ||
        renameat(store->folder_fd, tmp_path(draft->name, PART_SUFFIX).text, store->folder_fd,
                 path.text) < 0)
        return fail_errno(err, "moving a file to %s", path.text);
    draft->spent = true;
    return file_sync_folder(store->folder_fd, dirname(path.text), err);
}

bool draft_commit(struct draft *draft, const struct digest *digest, uint64_t size,
                  draft_enter *enter, const void *arg, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct store *store = draft->store;
    struct blob_record old = { 0 };

    draft->held = 0;
    if (draft->resumable) {
        drop_fd(&draft->mark_fd);
        unlinkat(store->folder_fd, tmp_path(draft->name, MARK_SUFFIX).text, 0);
    }
    if (draft->spent)
        return fail(err, ERR_IO, "an earlier write to %s was lost", store->options.path);
    if (!draft_reserve(draft, size, err) || !draft_trim(draft, size, err))
        return false;
    if (fsync(draft->fd) < 0)
        return fail_errno(err, "syncing a file in %s", store->options.path);
    if (!change_begin_growing(store, &change, err))
        return false;

    bool replaces = record_get(&change.txn, digest, &old);
    struct blob_record new = { size, MAX(old.last_use, clock_wall_us()), old.links, old.keeps };

    record_replace(&change, digest, replaces ? &old : NULL, &new);
    if (!enter(&change, arg, err) || !txn_ok(&change.txn, err))
        return false;

    change.transfer = draft->charge;
    bool ok = move_into_place(draft, digest, err);
    if (replaces && draft->spent) {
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

/* Returns how many bytes are left on disk for a later draft. */
static uint64_t park(struct draft *draft)
{
    if (draft->spent || draft->held < CHECKPOINT_STEP / 4 ||
        ftruncate(draft->fd, (off_t)draft->held) < 0)
        return 0;
    draft->mark.written = draft->held;
    write_mark(draft, true);
    return draft->spent ? 0 : draft->held;
}

void draft_drop(struct draft **pointer)
{
    AUTO(drop_mem) struct draft *draft = TAKE(*pointer);

    if (!draft)
        return;

    uint64_t held = draft->resumable ? park(draft) : 0;
    drop_fd(&draft->fd);
    drop_fd(&draft->mark_fd);
    if (draft->resumable) {
        unclaim(draft->store, draft->name, draft->charge, held);
    } else {
        if (!draft->digest.algorithm)
            remove_files(draft->store, draft->name);
        space_release(draft->store, draft->charge);
    }
    if (draft->digest.algorithm)
        readers_leave(draft->store, &draft->digest);
}

bool drafts_adopt(struct store *store, const char *file)
{
    struct mark mark, here = { 0 };
    char name[NAME_SIZE];
    struct stat st;
    uint64_t held;

    TEXT_COPY(name, file);
    const char *suffix = file + strlen(name);
    if (!text_equal(suffix, PART_SUFFIX) && !text_equal(suffix, MARK_SUFFIX))
        return false;
    if (table_get(&store->drafts, name))
        return true;

    AUTO(drop_fd)
    int mark_fd = openat(store->folder_fd, tmp_path(name, MARK_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    AUTO(drop_fd)
    int fd = openat(store->folder_fd, tmp_path(name, PART_SUFFIX).text, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || mark_fd < 0 || fstat(fd, &st) < 0 ||
        !file_read_at(mark_fd, &mark, sizeof mark, 0))
        return false;

    read_boot_id(&here);
    bool same_boot =
        here.boot_id[0] && memcmp(here.boot_id, mark.boot_id, sizeof mark.boot_id) == 0;
    uint64_t safe = same_boot ? mark.written : mark.synced;

    if (!safe || safe > (uint64_t)st.st_size || ftruncate(fd, (off_t)safe) < 0 ||
        !claim(store, name, 0, &held))
        return false;
    unclaim(store, name, 0, safe);
    return true;
}

struct parked {
    int64_t before;
    char name[NAME_SIZE];
    uint64_t charge;
};

static bool survey_parked(const char *name, void *value, void *arg)
{
    const struct resumable *entry = value;
    struct parked *parked = arg;

    if (entry->open)
        return true;
    parked->charge += parked_charge(entry->held);
    if (entry->parked_at <= parked->before) {
        parked->before = entry->parked_at;
        TEXT_COPY(parked->name, name);
    }
    return true;
}

uint64_t drafts_parked_charge(struct store *store)
{
    struct parked parked = { 0 };

    table_filter(&store->drafts, survey_parked, &parked);
    return parked.charge;
}

bool drafts_discard_parked(struct store *store, int64_t idle)
{
    struct parked oldest = { .before = clock_ms() - idle };
    uint64_t held;

    pthread_mutex_lock(&store->lock);
    table_filter(&store->drafts, survey_parked, &oldest);
    pthread_mutex_unlock(&store->lock);

    if (!oldest.name[0] || !claim(store, oldest.name, 0, &held))
        return false;
    unclaim(store, oldest.name, held ? parked_charge(held) : 0, 0);
    return true;
}
