/* Deleting tags, manifests and a repository's links to blobs.
 *
 * A deletion surveys the repository, writes a notice of what it found, and surveys again. Only the
 * second survey counts, since no push can use those names while the notice is valid. The first
 * finds the tags to name, and does the slow reading before the notice's time starts. */
#include <string.h>

#include "registry/bucket/private.h"

#define MAX_SURVEYS 4
#define MAX_KNOWN_IMAGES 65536

/* The order of deletion, in which nothing is left that leads to something deleted. */
enum deletion_step {
    STEP_TAGS,
    STEP_INDEX_VARIANTS,
    STEP_VARIANTS,
    STEP_INDEXES,
    STEP_REST,
    STEP_COUNT
};

struct removal {
    struct bucket *bucket;
    const struct repo *repo;
    const struct deletion *deletion; /* NULL for a blob */
    struct table digests;            /* that are to go */
    struct table indexes;            /* among those */
    struct strings subjects;         /* of those */
    struct strings keys[STEP_COUNT]; /* of all but the tags */
    struct table names;              /* for the notice */
    struct strings tags;             /* from the latest survey */

    struct manifest_entry *manifests; /* during a survey */
    pthread_mutex_t lock;             /* guards `harmless` */
    struct table harmless;            /* manifests that do not need any of `digests` */
};

static void removal_drop(struct removal *removal)
{
    table_clear(&removal->digests, NULL);
    table_clear(&removal->indexes, NULL);
    table_clear(&removal->names, NULL);
    table_clear(&removal->harmless, NULL);
    strings_drop(&removal->subjects);
    strings_drop(&removal->tags);
    for (size_t i = 0; i < STEP_COUNT; i++)
        strings_drop(&removal->keys[i]);
}

static void add_digest(struct removal *removal, const struct digest *digest)
{
    table_put(&removal->digests, digest_text(digest).text, removal);
    table_put(&removal->names, digest_text(digest).text, removal);
}

static bool add_harmless(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct removal *removal = arg;
    struct digest digest;

    if (digest_from_path(entry->name, "/link", &digest))
        table_put(&removal->harmless, digest_text(&digest).text, removal);
    return true;
}

/* An index that is or was under the subject's tag only lists a referrer, and does not need it. */
static bool add_referrer(struct removal *removal, const struct digest *digest,
                         const struct digest *subject, struct error *err)
{
    struct object_key history = tag_history_key(removal->repo, referrers_tag(subject).tag, NULL);

    strings_add(&removal->keys[STEP_REST], referrer_key(removal->repo, subject, digest).text);
    if (strings_contain(&removal->subjects, digest_text(subject).text))
        return true;
    strings_add(&removal->subjects, digest_text(subject).text);
    return s3_list(removal->bucket->s3,
                   &(struct s3_listing){ history.text, .visit = add_harmless, .arg = removal },
                   err);
}

/* One that is damaged can be deleted too. */
static bool add_manifest(struct removal *removal, const struct digest *digest, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };

    if (!load_and_parse(removal->bucket, digest, &document, &manifest, err) &&
        err->kind == ERR_UNAVAILABLE)
        return false;
    add_digest(removal, digest);
    table_put(&removal->harmless, digest_text(digest).text, removal);
    if (manifest.is_index)
        table_put(&removal->indexes, digest_text(digest).text, removal);
    strings_add(&removal->keys[manifest.is_index ? STEP_INDEXES : STEP_REST],
                revision_key(removal->repo, digest).text);
    return !manifest.subject.algorithm || add_referrer(removal, digest, &manifest.subject, err);
}

static bool is_known_image(struct bucket *bucket, const char *name)
{
    LOCKED(&bucket->lock);
    return table_get(&bucket->images, name);
}

static void remember_image(struct bucket *bucket, const char *name)
{
    LOCKED(&bucket->lock);
    if (bucket->images.count >= MAX_KNOWN_IMAGES)
        table_clear(&bucket->images, NULL);
    table_put(&bucket->images, name, bucket);
}

static bool is_harmless(struct removal *removal, const char *name)
{
    LOCKED(&removal->lock);
    return table_get(&removal->harmless, name);
}

static bool check_manifest(void *arg, size_t index, struct error *err)
{
    struct removal *removal = arg;
    const struct digest *digest = &removal->manifests[index].digest;
    struct digest_text name = digest_text(digest);
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(strings_drop) struct strings named = { 0 };
    const struct deletion *deletion = removal->deletion;

    if ((deletion && deletion->is_harmless && deletion->is_harmless(deletion->arg, digest)) ||
        is_harmless(removal, name.text) || (deletion && is_known_image(removal->bucket, name.text)))
        return true;
    if (!load_named_digests(removal->bucket, digest, &manifest, &named, err))
        return false;
    if (manifest.root && !manifest.is_index)
        remember_image(removal->bucket, name.text);

    bool may_need = !removal->deletion || (manifest.is_index && !is_generated_index(&manifest));
    for (size_t i = 0; may_need && i < named.count; i++)
        if (table_get(&removal->digests, named.items[i]))
            return fail(
                err, ERR_IN_USE,
                "%s %s of %s cannot be deleted while %s %s names it" FIX "delete that first",
                removal->deletion ? "manifest" : "blob", named.items[i], removal->repo->name,
                manifest.is_index ? "the index" : "the manifest", name.text);

    /* One whose bytes have gone may be pushed again before the next survey. */
    LOCKED(&removal->lock);
    if (manifest.root)
        table_put(&removal->harmless, name.text, removal);
    return true;
}

/* A variant needs its blobs. The manifests that it names, its source names too. */
static bool check_unused(struct removal *removal, struct error *err)
{
    AUTO(drop_mem) struct manifest_entry *manifests = NULL;
    AUTO(drop_mem) struct variant_link *variants = NULL;
    size_t count, variant_count = 0;

    if (!bucket_manifests(removal->bucket, removal->repo, &manifests, &count, err) ||
        (!removal->deletion && !list_variants(removal->bucket, removal->repo, NULL, S3_PATIENT,
                                              &variants, &variant_count, err)))
        return false;
    manifests = xresize(manifests, count + variant_count + 1, sizeof *manifests);
    for (size_t i = 0; i < variant_count; i++)
        manifests[count++] = (struct manifest_entry){ variants[i].digest };
    removal->manifests = manifests;
    return run_parallel(count, check_manifest, removal, err);
}

struct tag_search {
    const struct removal *removal;
    struct buf candidates; /* of struct tag_entry */
};

/* Takes "<tag>/index/<algorithm>/<hex>/link", which a tag has for all that it ever pointed to. */
static bool add_candidate(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct tag_search *search = arg;
    size_t length = strcspn(entry->name, "/");
    const char *path = text_after(entry->name + length, "/index/");
    struct tag_entry tag = { 0 };
    struct digest digest;

    if (path && length <= TAG_MAX_LENGTH && digest_from_path(path, "/link", &digest) &&
        table_get(&search->removal->digests, digest_text(&digest).text)) {
        text_copy(tag.name, length + 1, entry->name);
        buf_add(&search->candidates, &tag, sizeof tag);
    }
    return true;
}

static bool find_tags_of_manifests(struct removal *removal, struct error *err)
{
    struct object_key folder = tag_folder(removal->repo, NULL);
    struct tag_search search = { removal };
    bool ok =
        s3_list(removal->bucket->s3,
                &(struct s3_listing){ folder.text, .visit = add_candidate, .arg = &search }, err);
    size_t count = search.candidates.length / sizeof(struct tag_entry);
    AUTO(drop_mem) struct tag_entry *tags = (struct tag_entry *)buf_take(&search.candidates);

    if (!ok || !bucket_resolve_tags(removal->bucket, removal->repo, tags, &count, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (!table_get(&removal->digests, digest_text(&tags[i].digest).text) ||
            strings_contain(&removal->tags, tags[i].name))
            continue;
        if (removal->deletion->only_untagged)
            return fail(err, ERR_IN_USE, "the tag %s of %s points to %s", tags[i].name,
                        removal->repo->name, digest_text(&tags[i].digest).text);
        strings_add(&removal->tags, tags[i].name);
    }
    return true;
}

/* Sets `*grew` if it has found names that the notice must have. */
static bool survey(struct removal *removal, bool *grew, struct error *err)
{
    const struct deletion *deletion = removal->deletion;
    size_t before = removal->names.count;

    strings_drop(&removal->tags);
    for (size_t i = 0; deletion && i < deletion->count; i++)
        if (!deletion->references[i].digest.algorithm)
            strings_add(&removal->tags, deletion->references[i].tag);
    if (removal->digests.count > 0 &&
        (!check_unused(removal, err) || (deletion && !find_tags_of_manifests(removal, err))))
        return false;
    for (size_t i = 0; i < removal->tags.count; i++)
        table_put(&removal->names,
                  object_key("%s:%s", removal->repo->name, removal->tags.items[i]).text, removal);
    *grew = removal->names.count > before;
    return true;
}

static bool add_tag_keys(void *arg, size_t index, struct error *err)
{
    struct removal *removal = arg;
    const char *tag = removal->tags.items[index];
    AUTO(strings_drop) struct strings keys = { 0 };

    if (!list_keys(removal->bucket, tag_folder(removal->repo, tag).text, &keys, err))
        return false;

    LOCKED(&removal->lock);
    for (size_t i = 0; i < keys.count; i++) {
        bool is_tag = text_equal(keys.items[i], tag_key(removal->repo, tag).text);

        strings_add(&removal->keys[is_tag ? STEP_TAGS : STEP_REST], keys.items[i]);
    }
    return true;
}

static bool names_any(const struct removal *removal, const struct digest *digest, bool *found,
                      struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(strings_drop) struct strings named = { 0 };

    if (!load_named_digests(removal->bucket, digest, &manifest, &named, err))
        return false;
    for (size_t i = 0; i < named.count; i++)
        *found |= table_get(&removal->digests, named.items[i]) != NULL;
    return true;
}

static bool is_to_go(const struct removal *removal, const struct digest *digest)
{
    return table_get(&removal->digests, digest_text(digest).text);
}

/* No variant can be added while the notice has its source, itself or one of its entries.
 *
 * One that a client has pushed too stops being a variant, along with the indexes that name it.
 * Otherwise a repeated deletion of its digest would delete its source. */
static bool add_variant_keys(struct removal *removal, struct error *err)
{
    AUTO(drop_mem) struct variant_link *links = NULL;
    bool any_pushed = false;
    size_t count;

    if (!removal->deletion || removal->digests.count == 0)
        return true;
    if (!list_variants(removal->bucket, removal->repo, NULL, S3_PATIENT, &links, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        any_pushed |= is_to_go(removal, &links[i].digest);
    for (const struct variant_link *link = links; link < links + count; link++) {
        bool first = table_get(&removal->indexes, digest_text(&link->source).text);

        if (any_pushed && !names_any(removal, &link->digest, &first, err))
            return false;
        if (first || is_to_go(removal, &link->source) || is_to_go(removal, &link->digest))
            strings_add(&removal->keys[first ? STEP_INDEX_VARIANTS : STEP_VARIANTS],
                        variant_key(removal->repo, link).text);
    }
    return true;
}

static bool delete_keys(struct removal *removal, struct notice *notice, struct error *err)
{
    const struct deletion *deletion = removal->deletion;

    if (!run_parallel(removal->tags.count, add_tag_keys, removal, err) ||
        !add_variant_keys(removal, err) ||
        (deletion && deletion->confirm && !deletion->confirm(deletion->arg, err)))
        return false;
    for (size_t i = 0; i < STEP_COUNT; i++)
        if (!notice_delete_keys(notice, &removal->keys[i], err))
            return false;
    return true;
}

static bool add_name(const char *name, UNUSED void *value, void *arg)
{
    strings_add(arg, name);
    return true;
}

static bool run(struct removal *removal, struct error *err)
{
    bool grew;

    if (!survey(removal, &grew, err))
        return false;
    for (int surveys = 1; surveys < MAX_SURVEYS; surveys++) {
        AUTO(strings_drop) struct strings names = { 0 };
        AUTO(notice_drop) struct notice notice = { 0 };

        table_filter(&removal->names, add_name, &names);
        if (!notice_deletion(removal->bucket, &names, &notice, err) || !survey(removal, &grew, err))
            return false;
        if (!grew)
            return delete_keys(removal, &notice, err);
    }
    return fail(err, ERR_UNAVAILABLE, "the manifest keeps getting new tags" FIX "try again");
}

bool bucket_delete(struct bucket *bucket, const struct repo *repo, const struct deletion *deletion,
                   struct error *err)
{
    AUTO(removal_drop) struct removal removal = { bucket, repo, deletion };
    const struct reference *references = deletion->references;
    struct digest digest;

    if (deletion->count > DELETION_MAX_COUNT)
        return fail(err, ERR_TOO_LARGE, "at most %d can be deleted at once", DELETION_MAX_COUNT);
    if (deletion->count == 1 &&
        !bucket_resolve(bucket, repo, references, S3_PATIENT, &digest, err) && err->kind != ERR_IO)
        return false;
    for (size_t i = 0; i < deletion->count; i++)
        if (references[i].digest.algorithm && !add_manifest(&removal, &references[i].digest, err))
            return false;
    if (!run(&removal, err))
        return false;
    for (size_t i = 0; i < removal.subjects.count; i++)
        if (!digest_parse(removal.subjects.items[i], &digest, err) ||
            !referrers_update_index(bucket, repo, &digest, err))
            return false;
    return true;
}

bool bucket_delete_blob(struct bucket *bucket, const struct repo *repo, const struct digest *digest,
                        struct error *err)
{
    AUTO(removal_drop) struct removal removal = { bucket, repo };

    add_digest(&removal, digest);
    strings_add(&removal.keys[STEP_REST], layer_key(repo, digest).text);
    return bucket_find_blob(bucket, repo, digest, S3_PATIENT, err) && run(&removal, err);
}
