/* Garbage collection, while other servers push.
 *
 * It reads every manifest, and takes old blobs and links that none names as garbage. For each batch
 * it then writes a notice, and leaves out what has been claimed since. Any doubt ends it. */
#include <stdlib.h>
#include <string.h>

#include "registry/bucket/private.h"

#define BATCH_LENGTH 256

/* Digests by their first eight bytes. Two that share those only keep some garbage. */
struct digest_set {
    struct buf prefixes;
    size_t sorted_length;
};

static void set_drop(struct digest_set *set)
{
    buf_drop(&set->prefixes);
}

static int compare_prefixes(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uint64_t));
}

static void set_add_all(struct digest_set *set, const struct strings *names)
{
    struct error ignored; /* a claim has tags too */
    struct digest digest;

    for (size_t i = 0; i < names->count; i++)
        if (digest_parse(names->items[i], &digest, &ignored))
            buf_add(&set->prefixes, digest.bytes, sizeof(uint64_t));
}

static bool set_has(struct digest_set *set, const struct digest *digest)
{
    size_t count = set->prefixes.length / sizeof(uint64_t);

    if (set->sorted_length < set->prefixes.length)
        qsort(set->prefixes.data, count, sizeof(uint64_t), compare_prefixes);
    set->sorted_length = set->prefixes.length;
    return count &&
           bsearch(digest->bytes, set->prefixes.data, count, sizeof(uint64_t), compare_prefixes);
}

struct garbage {
    char *key;
    struct digest digest;
    uint64_t size; /* SIZE_UNKNOWN for a link */
    bool held;
};

struct collection {
    struct bucket *bucket;
    struct collection_report *report;
    struct stopwatch started;

    struct repo repo; /* that is being read */
    struct manifest_entry *manifests;
    struct variant_link *variants;
    struct strings new_claims;
    struct table known_claims;
    struct garbage batch[BATCH_LENGTH];
    size_t batch_length;

    pthread_mutex_t lock; /* guards the sets while they are filled */
    struct digest_set named_here, named, claimed;
};

static void clear_batch(struct collection *self)
{
    while (self->batch_length > 0)
        free(self->batch[--self->batch_length].key);
}

static void collection_drop(struct collection **pointer)
{
    AUTO(drop_mem) struct collection *self = TAKE(*pointer);

    clear_batch(self);
    strings_drop(&self->new_claims);
    table_clear(&self->known_claims, NULL);
    set_drop(&self->named_here);
    set_drop(&self->named);
    set_drop(&self->claimed);
}

/* Expired objects of Stowage's own. */

struct expiry {
    struct bucket *bucket;
    const char *folder;
    struct strings keys;
};

static bool add_if_expired(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct expiry *expiry = arg;

    if (entry->age > expiry->bucket->grace)
        strings_add(&expiry->keys, object_key("%s%s", expiry->folder, entry->name).text);
    return true;
}

static bool delete_expired(void *arg, size_t index, struct error *err)
{
    const struct expiry *expiry = arg;

    return s3_delete(expiry->bucket->s3, expiry->keys.items[index], err);
}

static bool expire(struct bucket *bucket, const char *folder, struct error *err)
{
    struct expiry expiry = { bucket, folder };
    bool ok =
        s3_list(bucket->s3, &(struct s3_listing){ folder, .visit = add_if_expired, .arg = &expiry },
                err) &&
        run_parallel(expiry.keys.count, delete_expired, &expiry, err);

    strings_drop(&expiry.keys);
    return ok;
}

struct upload_search {
    struct bucket *bucket;
    struct strings folders;
    struct table in_use;
};

static bool note_upload(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct upload_search *search = arg;
    struct object_key folder =
        object_key(UPLOADS "%.*s/", (int)strcspn(entry->name, "/"), entry->name);
    struct strings *folders = &search->folders;

    if (folders->count == 0 || !text_equal(folders->items[folders->count - 1], folder.text))
        strings_add(folders, folder.text);
    if (entry->age <= search->bucket->grace)
        table_put(&search->in_use, folder.text, search);
    return true;
}

static bool expire_uploads(struct bucket *bucket, uint64_t *count, struct error *err)
{
    struct upload_search search = { bucket };
    bool ok = s3_list(bucket->s3,
                      &(struct s3_listing){ UPLOADS, .visit = note_upload, .arg = &search }, err);

    for (size_t i = 0; ok && i < search.folders.count; i++) {
        if (table_get(&search.in_use, search.folders.items[i]))
            continue;
        ok = upload_folder_delete(bucket, search.folders.items[i], err);
        *count += ok;
    }
    strings_drop(&search.folders);
    table_clear(&search.in_use, NULL);
    return ok;
}

bool expire_own_objects(struct bucket *bucket, uint64_t *uploads, struct error *err)
{
    static const char *const expiring[] = { CLAIMS, HOLDS, PUSHING, DELETING, LOCKS, PROBES };

    if (!bucket_check_once(bucket, err) || !expire_uploads(bucket, uploads, err))
        return false;
    for (size_t i = 0; i < LENGTH(expiring); i++)
        if (!expire(bucket, expiring[i], err))
            return false;
    return true;
}

/* Deleting a batch. */

static bool note_claim(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct collection *self = arg;

    if (!table_put(&self->known_claims, entry->name, self))
        strings_add(&self->new_claims, object_key(CLAIMS "%s", entry->name).text);
    return true;
}

static bool read_claim(void *arg, size_t index, struct error *err)
{
    struct collection *self = arg;
    AUTO(strings_drop) struct strings names = { 0 };

    if (!notice_read(self->bucket, self->new_claims.items[index], &names, err))
        return false;
    LOCKED(&self->lock);
    set_add_all(&self->claimed, &names);
    return true;
}

/* A manifest that was written after the start has a claim, which lasts for at least half the grace
 * period from then on. */
static bool read_claims(struct collection *self, struct error *err)
{
    strings_drop(&self->new_claims);
    return s3_list(self->bucket->s3,
                   &(struct s3_listing){ CLAIMS, .visit = note_claim, .arg = self }, err) &&
           run_parallel(self->new_claims.count, read_claim, self, err) &&
           (stopwatch_read(self->started) < self->bucket->grace / 2 ||
            fail(err, ERR_UNAVAILABLE,
                 "it took more than half of limits.upload_timeout" FIX
                 "raise that on all servers"));
}

static bool find_hold(void *arg, size_t index, struct error *err)
{
    struct collection *self = arg;
    struct garbage *garbage = &self->batch[index];
    uint64_t size;

    garbage->held =
        s3_size(self->bucket->s3, hold_key(&garbage->digest).text, S3_PATIENT, &size, err);
    return garbage->held || err->kind == ERR_NOT_FOUND;
}

static bool delete_batch(struct collection *self, struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };
    AUTO(strings_drop) struct strings keys = { 0 };
    AUTO(notice_drop) struct notice notice = { 0 };
    struct collection_report after = *self->report;

    if (self->batch_length == 0)
        return true;
    for (size_t i = 0; i < self->batch_length; i++)
        strings_add(&names, digest_text(&self->batch[i].digest).text);
    if (!notice_collection(self->bucket, &names, &notice, err) || !read_claims(self, err) ||
        !run_parallel(self->batch_length, find_hold, self, err))
        return false;

    for (const struct garbage *at = self->batch; at < self->batch + self->batch_length; at++) {
        if (at->held || set_has(&self->claimed, &at->digest))
            continue;
        strings_add(&keys, at->key);
        after.blobs += at->size != SIZE_UNKNOWN;
        after.bytes += at->size != SIZE_UNKNOWN ? at->size : 0;
    }
    clear_batch(self);
    if (!notice_delete_keys(&notice, &keys, err))
        return false;
    *self->report = after;
    return true;
}

static bool add_garbage(struct collection *self, const char *key, const struct digest *digest,
                        uint64_t size, struct error *err)
{
    if (set_has(&self->claimed, digest))
        return true;
    self->batch[self->batch_length++] = (struct garbage){ xstrdup(key), *digest, size };
    return self->batch_length < BATCH_LENGTH || delete_batch(self, err);
}

/* Finding the garbage. */

/* A variant keeps only its parts in the repository, so that it does not keep itself. */
static bool read_names(struct collection *self, const struct digest *digest, bool is_variant,
                       struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(strings_drop) struct strings names = { 0 };
    struct digest_text own = digest_text(digest);

    if (!load_named_digests(self->bucket, digest, &manifest, &names, err))
        return fail_context(err, "reading the manifest %s of %s", own.text, self->repo.name);

    LOCKED(&self->lock);
    if (is_variant)
        set_add_all(&self->named_here, &names);
    strings_add(&names, own.text);
    if (!is_variant)
        set_add_all(&self->named_here, &names);
    set_add_all(&self->named, &names);
    return true;
}

static bool read_manifest(void *arg, size_t index, struct error *err)
{
    struct collection *self = arg;

    return read_names(self, &self->manifests[index].digest, false, err);
}

static bool read_variant(void *arg, size_t index, struct error *err)
{
    struct collection *self = arg;

    return read_names(self, &self->variants[index].digest, true, err);
}

/* Only distribution leaves a variant without its source. It would be served again if that were
 * pushed again, so what it names is kept until a later collection finds its link gone. */
static bool collect_variants(struct collection *self, struct error *err)
{
    AUTO(drop_mem) struct variant_link *links = NULL;
    size_t count;

    if (!list_variants(self->bucket, &self->repo, NULL, S3_PATIENT, &links, &count, err))
        return false;
    self->variants = links;
    if (!run_parallel(count, read_variant, self, err))
        return false;
    for (const struct variant_link *link = links; link < links + count; link++)
        if (link->age > self->bucket->grace && !set_has(&self->named_here, &link->source) &&
            !set_has(&self->named_here, &link->digest) &&
            !add_garbage(self, variant_key(&self->repo, link).text, &link->source, SIZE_UNKNOWN,
                         err))
            return false;
    return true;
}

static bool consider_link(void *arg, const struct s3_entry *entry, struct error *err)
{
    struct collection *self = arg;
    struct digest digest;

    return entry->age <= self->bucket->grace || !digest_from_path(entry->name, "/link", &digest) ||
           set_has(&self->named_here, &digest) ||
           add_garbage(self, layer_key(&self->repo, &digest).text, &digest, SIZE_UNKNOWN, err);
}

static bool consider_blob(void *arg, const struct s3_entry *entry, struct error *err)
{
    struct collection *self = arg;
    struct digest digest;

    return entry->age <= self->bucket->grace || !digest_from_blob_path(entry->name, &digest) ||
           set_has(&self->named, &digest) ||
           add_garbage(self, blob_key(&digest).text, &digest, entry->size, err);
}

static bool collect_repository(struct collection *self, const char *name, struct error *err)
{
    AUTO(drop_mem) struct manifest_entry *manifests = NULL;
    size_t count;

    TEXT_COPY(self->repo.name, name);
    set_drop(&self->named_here);
    self->named_here = (struct digest_set){ 0 };
    if (!bucket_manifests(self->bucket, &self->repo, &manifests, &count, err))
        return false;
    self->manifests = manifests;

    struct object_key links = layer_key(&self->repo, NULL);
    return run_parallel(count, read_manifest, self, err) && collect_variants(self, err) &&
           s3_list(self->bucket->s3,
                   &(struct s3_listing){ links.text, .visit = consider_link, .arg = self }, err);
}

bool bucket_collect(struct bucket *bucket, struct collection_report *out, struct error *err)
{
    AUTO(collection_drop) struct collection *self = xalloc(sizeof *self);
    AUTO(strings_drop) struct strings names = { 0 };

    *out = (struct collection_report){ 0 };
    self->bucket = bucket;
    self->report = out;
    if (!expire_own_objects(bucket, &out->uploads, err))
        return false;

    self->started = stopwatch_start();
    if (!read_claims(self, err) || !list_all_repositories(bucket, &names, err))
        return false;
    for (size_t i = 0; i < names.count; i++)
        if (!collect_repository(self, names.items[i], err))
            return false;
    /* Links go before their blobs. */
    return delete_batch(self, err) &&
           s3_list(bucket->s3,
                   &(struct s3_listing){ "blobs/", .visit = consider_blob, .arg = self }, err) &&
           delete_batch(self, err);
}
