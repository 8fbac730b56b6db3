/* Referrers, which distribution's layout has no place for.
 *
 * Stowage writes one link for each, so that two pushes cannot overwrite each other. Clients of
 * distribution keep an index under the tag sha256-<hex> instead. Stowage reads that index, and
 * keeps it up to date, so that either registry lists the referrers that the other was given. */
#include <string.h>

#include "common/encoding.h"
#include "common/oci/attachment.h"
#include "registry/bucket/private.h"

#define GENERATED "dev.stowage.referrers-of"
#define MAX_UPDATES 16

struct reference referrers_tag(const struct digest *subject)
{
    return attachment_tag(subject, TAG_REFERRERS);
}

bool is_generated_index(const struct manifest *manifest)
{
    return manifest->is_index &&
           json_member(json_object_get(manifest->root, "annotations"), GENERATED);
}

/* Start from { bucket, repo, subject, patience }; referrer_list_drop suits AUTO. */
struct referrer_list {
    struct bucket *bucket;
    const struct repo *repo;
    const struct digest *subject;
    enum s3_patience patience;

    struct digest index; /* under the tag, or { 0 } */
    bool index_is_generated, tag_is_taken;
    json_t *listed; /* digest -> descriptor, from that index */

    struct table seen;
    struct strings candidates; /* the digests from there and from the links, sorted */
    json_t **descriptors;      /* of each candidate; NULL if the repository lacks it */
    json_t *result;
};

static void referrer_list_drop(struct referrer_list *list)
{
    for (size_t i = 0; list->descriptors && i < list->candidates.count; i++)
        json_decref(list->descriptors[i]);
    drop_mem(&list->descriptors);
    table_clear(&list->seen, NULL);
    strings_drop(&list->candidates);
    json_decref(list->listed);
    json_decref(list->result);
}

static bool add_link(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct referrer_list *list = arg;
    struct digest digest;

    if (digest_from_path(entry->name, "/link", &digest))
        table_put(&list->seen, digest_text(&digest).text, list);
    return true;
}

static bool find_revision(const struct referrer_list *list, const struct digest *digest,
                          struct error *err)
{
    return bucket_resolve(list->bucket, list->repo, &(struct reference){ .digest = *digest },
                          list->patience, &(struct digest){ 0 }, err);
}

static bool read_index(struct referrer_list *list, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest index = { 0 };
    struct reference tag = referrers_tag(list->subject);
    struct digest digest;

    list->listed = json_object();
    if (!bucket_resolve(list->bucket, list->repo, &tag, list->patience, &digest, err) ||
        !find_revision(list, &digest, err) ||
        !load_and_parse(list->bucket, &digest, &document, &index, err))
        return err->kind == ERR_NOT_FOUND;
    list->index = digest;
    list->index_is_generated = is_generated_index(&index);
    list->tag_is_taken = !index.is_index;
    for (size_t i = 0; index.is_index && i < index.child_count; i++) {
        struct digest_text name = digest_text(&index.children[i].digest);

        json_object_set(list->listed, name.text, index.children[i].json);
        table_put(&list->seen, name.text, list);
    }
    return true;
}

static json_t *describe(const struct document *document, const struct manifest *manifest)
{
    json_t *annotations = json_object_get(manifest->root, "annotations");

    return json_pack("{ss ss sI ss* sO*}", "mediaType", document->media_type, "digest",
                     digest_text(&document->digest).text, "size", (json_int_t)document->body.length,
                     "artifactType", manifest->artifact_type, "annotations",
                     json_is_object(annotations) ? annotations : NULL);
}

static bool describe_candidate(void *arg, size_t index, struct error *err)
{
    struct referrer_list *list = arg;
    const char *name = list->candidates.items[index];
    const json_t *listed = json_object_get(list->listed, name);
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct digest digest;

    if (!digest_parse(name, &digest, err) || !find_revision(list, &digest, err) ||
        (!listed && !load_and_parse(list->bucket, &digest, &document, &manifest, err)))
        return err->kind == ERR_NOT_FOUND;
    list->descriptors[index] = listed ? json_deep_copy(listed) : describe(&document, &manifest);
    return true;
}

static bool add_candidate(const char *name, UNUSED void *value, void *arg)
{
    strings_add(arg, name);
    return true;
}

static bool gather(struct referrer_list *list, struct error *err)
{
    struct object_key folder = referrer_key(list->repo, list->subject, NULL);
    struct s3_listing listing = { folder.text, .patience = list->patience, .visit = add_link,
                                  .arg = list };

    if (!read_index(list, err) || !s3_list(list->bucket->s3, &listing, err))
        return false;
    table_filter(&list->seen, add_candidate, &list->candidates);
    list->descriptors = xalloc((list->candidates.count + 1) * sizeof(json_t *));
    if (!run_parallel(list->candidates.count, describe_candidate, list, err))
        return false;
    list->result = json_array();
    for (size_t i = 0; i < list->candidates.count; i++)
        json_array_append(list->result, list->descriptors[i]);
    return true;
}

json_t *bucket_referrers(struct bucket *bucket, const struct repo *repo,
                         const struct digest *subject, enum s3_patience patience, struct error *err)
{
    AUTO(referrer_list_drop) struct referrer_list list = { bucket, repo, subject, patience };

    return gather(&list, err) ? TAKE(list.result) : NULL;
}

static bool index_is_current(const struct referrer_list *list)
{
    for (size_t i = 0; i < list->candidates.count; i++)
        if (!list->descriptors[i] != !json_object_get(list->listed, list->candidates.items[i]))
            return false;
    return true;
}

/* ERR_TOO_LARGE if the list does not fit into a manifest. */
static bool write_index(const struct referrer_list *list, struct digest *out, struct error *err)
{
    json_auto_t *root =
        json_pack("{si ss sO s{ss}}", "schemaVersion", 2, "mediaType", MEDIA_OCI_INDEX, "manifests",
                  list->result, "annotations", GENERATED, digest_text(list->subject).text);
    AUTO(drop_str) char *text = must(json_dumps(root, JSON_COMPACT));
    struct document document = { digest_of(DIGEST_SHA256, text, strlen(text)),
                                 .body = { text, strlen(text) } };
    AUTO(manifest_drop) struct manifest index = { 0 };
    struct reference tag = referrers_tag(list->subject);

    *out = document.digest;
    if (!manifest_parse(text, strlen(text), &index, err))
        return fail_wrapped(err, ERR_TOO_LARGE, "%s", err->cause);
    return write_manifest(list->bucket, list->repo, &document, &index,
                          &(struct strings){ (char *[]){ tag.tag }, 1 }, err);
}

/* It would otherwise stay as an untagged image, and keep the referrers that it lists. */
static bool delete_replaced(struct bucket *bucket, const struct repo *repo,
                            const struct digest *index, struct error *err)
{
    struct deletion deletion = { &(struct reference){ .digest = *index }, 1, true };

    return bucket_delete(bucket, repo, &deletion, err) || err->kind == ERR_IN_USE ||
           err->kind == ERR_NOT_FOUND;
}

/* Adds the digest of each index that Stowage has written under the tag, apart from `except`. */
static bool list_generated(struct bucket *bucket, const struct repo *repo, const char *tag,
                           const struct digest *except, struct buf *digests, struct error *err)
{
    struct object_key history = tag_history_key(repo, tag, NULL);
    AUTO(strings_drop) struct strings keys = { 0 };

    if (!list_keys(bucket, history.text, &keys, err))
        return false;
    for (size_t i = 0; i < keys.count; i++) {
        AUTO(document_drop) struct document document = { 0 };
        AUTO(manifest_drop) struct manifest index = { 0 };
        struct digest digest;

        if (digest_from_path(keys.items[i] + strlen(history.text), "/link", &digest) &&
            !digest_equal(&digest, except) &&
            load_and_parse(bucket, &digest, &document, &index, err) && is_generated_index(&index))
            buf_add(digests, &digest, sizeof digest);
    }
    return true;
}

bool referrers_delete_generated(struct bucket *bucket, const struct repo *repo, const char *tag,
                                struct error *err)
{
    AUTO(buf_drop) struct buf indexes = { 0 };
    enum attachment_tag kind;
    struct digest subject;

    if (!attachment_tag_parse(tag, &subject, &kind) || kind != TAG_REFERRERS)
        return true;
    if (!list_generated(bucket, repo, tag, &(struct digest){ 0 }, &indexes, err))
        return false;
    for (size_t i = 0; i < indexes.length / sizeof(struct digest); i++)
        if (!delete_replaced(bucket, repo, (const struct digest *)indexes.data + i, err))
            return false;
    return true;
}

/* If another server has just gone back to this index, the next round finds that out. */
static bool unlink_generated(const struct referrer_list *list, const struct digest *index,
                             struct error *err)
{
    struct reference tag = referrers_tag(list->subject);
    struct s3 *s3 = list->bucket->s3;

    return s3_delete(s3, revision_key(list->repo, index).text, err) &&
           s3_delete(s3, tag_history_key(list->repo, tag.tag, index).text, err);
}

/* Of two servers that replace one index at the same time, the later overwrites the other's without
 * having seen it. That one would stay as an untagged image. */
static bool unlink_overwritten(const struct referrer_list *list, bool *found, struct error *err)
{
    struct reference tag = referrers_tag(list->subject);
    AUTO(buf_drop) struct buf indexes = { 0 };

    if (!list_generated(list->bucket, list->repo, tag.tag, &list->index, &indexes, err))
        return false;
    *found = indexes.length > 0;
    for (size_t i = 0; i < indexes.length / sizeof(struct digest); i++)
        if (!unlink_generated(list, (const struct digest *)indexes.data + i, err))
            return false;
    return true;
}

static bool replace_index(const struct referrer_list *list, struct error *err)
{
    struct reference tag = referrers_tag(list->subject);
    struct digest written = { 0 };

    if (json_array_size(list->result) > 0
            ? !write_index(list, &written, err)
            : !bucket_delete(list->bucket, list->repo, &(struct deletion){ &tag, 1 }, err))
        return false;
    if (!list->index.algorithm || digest_equal(&written, &list->index))
        return true;
    return list->index_is_generated ? unlink_generated(list, &list->index, err)
                                    : delete_replaced(list->bucket, list->repo, &list->index, err);
}

/* Every server looks again after it has written. Whichever writes last therefore sees any link
 * that the index lacks. */
bool referrers_update_index(struct bucket *bucket, const struct repo *repo,
                            const struct digest *subject, struct error *err)
{
    for (int updates = 0; updates < MAX_UPDATES; updates++) {
        AUTO(referrer_list_drop) struct referrer_list list = { bucket, repo, subject };

        if (!gather(&list, err))
            return false;
        if (list.tag_is_taken)
            return true;
        if (index_is_current(&list)) {
            bool changed = false;

            if (updates > 0 && !unlink_overwritten(&list, &changed, err))
                return false;
            if (!changed)
                return true;
            continue;
        }
        /* The other two mean that someone has just deleted a referrer or the tag. */
        if (!replace_index(&list, err) && err->kind != ERR_INCOMPLETE && err->kind != ERR_NOT_FOUND)
            return err->kind == ERR_TOO_LARGE;
    }
    return true; /* others keep changing the list, and will update the index themselves */
}
