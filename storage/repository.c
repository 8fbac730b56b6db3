#include <inttypes.h>
#include <string.h>

#include "common/encoding.h"
#include "storage/blob_writer_private.h"
#include "storage/deferred.h"
#include "storage/delete.h"
#include "storage/holds.h"
#include "storage/repository.h"

/* What recording one reference to a digest may add to the index, with pages half full. */
#define INDEX_ENTRY_SIZE 512

bool repository_exists(struct store *store, const struct repo *repo)
{
    AUTO(txn_drop) struct txn txn = txn_read(store->index);

    bool exists = txn_any(&txn, T_REPOS, key_repo(NULL, repo));
    if (!txn.failure)
        return exists;

    /* Returning false would let an upstream's image of the same name replace a pushed one. */
    LOCKED(&store->lock);
    return repo_is_local(repo) && store->totals.charged > store->totals.evictable;
}

/* Lists what follows `prefix` in each key. `at` is the key to start after, or { 0 }. */
static bool list_names(struct store *store, enum index_table table, struct key prefix,
                       struct key at, size_t limit, struct strings *out, struct error *err)
{
    char name[sizeof at.bytes + 1];

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    for (size_t i = 0; i < limit && txn_next(&txn, table, prefix, &at, NULL); i++) {
        key_read_text(&at, prefix.length, name, sizeof name);
        strings_add(out, name);
    }
    return txn_ok(&txn, err);
}

bool repository_list(struct store *store, const char *host, const char *after, size_t limit,
                     struct strings *out, struct error *err)
{
    struct key prefix = { 0 }, at = { 0 };

    if (host) {
        prefix = key_text(NULL, host);
        prefix = key_text(&prefix, "/");
    }
    if (after) {
        at = key_bytes(&prefix, after, strnlen(after, sizeof at.bytes - 2 - prefix.length));
        at = key_bytes(&at, "", 1);
    }
    return list_names(store, T_REPOS, prefix, at, limit, out, err);
}

bool repository_tags(struct store *store, const struct repo *repo, const char *after, size_t limit,
                     struct strings *out, struct error *err)
{
    struct key prefix = key_repo(NULL, repo), at = { 0 };

    if (after)
        at = key_bytes(&prefix, after, strnlen(after, TAG_MAX_LENGTH));
    return list_names(store, T_TAGS, prefix, at, limit, out, err);
}

bool repository_referrers(struct store *store, const struct repo *repo,
                          const struct digest *subject, const struct digest *after,
                          bool (*visit)(void *arg, json_t *descriptor), void *arg,
                          struct error *err)
{
    struct key prefix = link_key(repo, subject),
               at = after ? key_digest(&prefix, after) : (struct key){ 0 };
    struct value value;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    while (txn_next(&txn, T_REFERRERS, prefix, &at, &value)) {
        json_auto_t *descriptor = json_decode(value.bytes, value.length, 0, NULL);

        if (descriptor && !visit(arg, descriptor))
            break;
    }
    return txn_ok(&txn, err);
}

static bool fail_missing(struct txn *txn, const struct repo *repo, const char *what,
                         const char *name, struct error *err)
{
    return txn_ok(txn, err) &&
           fail(err, ERR_NOT_FOUND, "%s has no %s %s", repo_text(repo).text, what, name);
}

bool repository_tag(struct store *store, const struct repo *repo, const char *name, struct tag *out,
                    struct error *err)
{
    struct tag_record record;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    if (!txn_get_record(&txn, T_TAGS, name_key(repo, name), &record, sizeof record))
        return fail_missing(&txn, repo, "tag", name, err);
    *out = (struct tag){ record.digest, record.checked };
    return true;
}

bool repository_set_tag(struct store *store, const struct repo *repo, const char *name,
                        const struct digest *digest, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct link_record link;

    if (!change_begin_growing(store, &change, err))
        return false;
    if (!link_get(&change.txn, repo, digest, &link) || !(link.flags & LINK_MANIFEST))
        return fail_missing(&change.txn, repo, "manifest", digest_text(digest).text, err);
    tag_put(&change, repo, name, digest);
    return change_commit(&change, err);
}

bool repository_link(struct store *store, const struct repo *repo, const struct digest *digest,
                     struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct blob_record record;

    if (!change_begin_growing(store, &change, err))
        return false;
    if (!record_protect(&change, digest, &record) ||
        !blob_file_is_whole(store, digest, record.size))
        return fail_missing(&change.txn, repo, "blob", digest_text(digest).text, err);
    link_add_blob(&change, repo, digest);
    return change_commit(&change, err);
}

static void apply_share(struct change *change, struct deferred_write *write)
{
    link_add_blob(change, &write->repo, &write->digest);
}

bool repository_share(struct store *store, const struct repo *repo, const struct digest *digest,
                      struct error *err)
{
    struct deferred_write write = { DEFERRED_LINK, *repo, *digest, apply_share, INDEX_ENTRY_SIZE };
    struct blob_info info;

    if (!blob_info(store, NULL, digest, &info) || !blob_file_is_whole(store, digest, info.size))
        return fail(err, ERR_NOT_FOUND, "%s is not stored", digest_text(digest).text);
    return deferred_add(store, &write) ||
           fail(err, ERR_BUSY, "too many changes are waiting for the disk" FIX "try again");
}

bool repository_names_blob(struct store *store, const struct repo *repo,
                           const struct digest *digest, uint64_t *size)
{
    struct key at = { 0 };

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    return txn_next(&txn, T_BACKLINKS, backlink_prefix(repo, digest, BACKLINK_BLOB), &at, NULL) &&
           (!size || txn_get_record(&txn, T_BACKLINKS, at, size, sizeof *size));
}

void repository_hold(struct store *store, const struct repo *repo, const struct digest *digest)
{
    struct link_record link;

    AUTO(txn_drop) struct txn txn = txn_read(store->index);
    if (!repo_is_local(repo) || !link_get(&txn, repo, digest, &link))
        return;

    /* Clients check a blob that they have just uploaded, which is not a second push. */
    hold_add(store, repo, digest, PUSH_GRACE, link.uses > 0);
    if (link.flags & LINK_DERIVED)
        blob_lease(store, digest);
}

struct new_manifest {
    const struct repo *repo;
    const struct document *document;
    const struct manifest *pushed; /* NULL for an upstream's */
    const char *const *tags;
    size_t tag_count;
    const struct manifest *cached; /* NULL for a pushed one; empty if it cannot be parsed */
};

/* Checks that the repository has what a descriptor names, and gives its link. */
static bool find_child(struct change *change, const struct new_manifest *new,
                       const struct descriptor *child, struct link_record *link, struct error *err)
{
    bool is_manifest = child->is_manifest;
    struct digest_text name = digest_text(&child->digest);
    struct blob_record record;

    if (!record_protect(change, &child->digest, &record) ||
        !link_get(&change->txn, new->repo, &child->digest, link) ||
        !(link->flags & (is_manifest ? LINK_MANIFEST : LINK_BLOB)) ||
        !blob_file_is_whole(change->store, &child->digest, record.size))
        return txn_ok(&change->txn, err) &&
               fail(err, ERR_INCOMPLETE,
                    "the manifest names %s, which %s lacks" FIX "push that first", name.text,
                    new->repo->name);
    if (is_manifest && (link->flags & LINK_DERIVED))
        return fail(err, ERR_INCOMPLETE,
                    "the index names %s, which is a zstd variant" FIX
                    "push it first, or name its source",
                    name.text);
    if (record.size != child->size)
        return fail(err, ERR_INVALID,
                    "the manifest gives %s a size of %" PRIu64 ", but it has %" PRIu64 " bytes",
                    name.text, child->size, record.size);
    if (is_manifest && link->depth >= MANIFEST_MAX_NESTING)
        return fail(err, ERR_INVALID, "indexes nest deeper than the limit of %d",
                    MANIFEST_MAX_NESTING);
    return true;
}

static bool is_among(const struct digest *digest, const struct digest *list, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (digest_equal(&list[i], digest))
            return true;
    return false;
}

/* Checks everything that a pushed manifest names and, if it is `fresh`, counts a use of each.
 * Otherwise it does so for the foreign parts that have arrived since, such as another platform. */
static bool claim_children(struct change *change, const struct new_manifest *new, bool fresh,
                           uint8_t *depth, struct error *err)
{
    const struct manifest *manifest = new->pushed;
    AUTO(buf_drop) struct buf needs = { 0 };
    struct link_record link;
    size_t count;
    AUTO(drop_mem)
    struct digest *claimed =
        digests_get(&change->txn, T_NEEDS, link_key(new->repo, &new->document->digest), &count);

    buf_add(&needs, fresh ? &manifest->subject : claimed, (fresh ? 1 : count) * sizeof *claimed);
    for (size_t i = 0; i < manifest->child_count; i++) {
        const struct descriptor *child = &manifest->children[i];

        if (!find_child(change, new, child, &link, err)) {
            if (child->foreign && err->kind == ERR_INCOMPLETE)
                continue;
            return false;
        }
        if (child->is_manifest)
            *depth = MAX(*depth, link.depth + 1);
        if (!fresh && (!child->foreign || is_among(&child->digest, claimed, count)))
            continue;
        link.uses++;
        link.flags &= ~LINK_DERIVED;
        link_put(change, new->repo, &child->digest, &link);
        txn_delete(&change->txn, T_ORPHANS, link_key(new->repo, &child->digest));
        buf_add(&needs, &child->digest, sizeof child->digest);
    }
    if (needs.length > count * sizeof *claimed)
        txn_put(&change->txn, T_NEEDS, link_key(new->repo, &new->document->digest), needs.data,
                needs.length);
    return true;
}

/* A push has uploaded, mounted or checked every part, and its manifest ends those holds. A client
 * that only adds a tag has done none of that, and must not end another client's. */
static void release_holds(struct change *change, const struct new_manifest *new, bool fresh)
{
    const struct manifest *manifest = new->pushed;
    struct store *store = change->store;
    struct link_record link;
    bool all_held = true;

    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < manifest->child_count; i++)
        all_held &= manifest->children[i].foreign ||
                    hold_until(store, new->repo, &manifest->children[i].digest) > 0;
    pthread_mutex_unlock(&store->lock);

    for (size_t i = 0; i < manifest->child_count; i++) {
        const struct digest *child = &manifest->children[i].digest;

        if (all_held ||
            (link_get(&change->txn, new->repo, child, &link) && link.uses <= 1 && fresh))
            hold_release(store, new->repo, child, false);
    }

    /* A client checks an image before it signs it, and no index follows. */
    if (manifest->subject.algorithm &&
        txn_any(&change->txn, T_TAGGED, link_key(new->repo, &manifest->subject)))
        hold_release(store, new->repo, &manifest->subject, false);
}

static void index_referrer(struct change *change, const struct new_manifest *new)
{
    const struct document *document = new->document;
    const struct manifest *manifest = new->pushed;
    json_t *annotations = json_object_get(manifest->root, "annotations");
    json_auto_t *descriptor =
        json_pack("{ss ss sI ss* sO*}", "mediaType", document->media_type, "digest",
                  digest_text(&document->digest).text, "size", (json_int_t)document->body.length,
                  "artifactType", manifest->artifact_type, "annotations",
                  json_is_object(annotations) ? annotations : NULL);
    AUTO(drop_str) char *text = must(json_dumps(descriptor, JSON_COMPACT));
    struct key subject = link_key(new->repo, &manifest->subject);

    txn_put(&change->txn, T_REFERRERS, key_digest(&subject, &document->digest), text, strlen(text));
}

static bool index_manifest(struct change *change, const void *arg, struct error *err)
{
    const struct new_manifest *new = arg;
    const struct digest *digest = &new->document->digest;
    struct link_record link;

    link_get(&change->txn, new->repo, digest, &link);
    if (new->pushed) {
        bool fresh = !txn_any(&change->txn, T_NEEDS, link_key(new->repo, digest));

        if (!claim_children(change, new, fresh, &link.depth, err))
            return false;
        if (new->pushed->subject.algorithm)
            index_referrer(change, new);
        txn_delete(&change->txn, T_ORPHANS, link_key(new->repo, digest));
        release_holds(change, new, fresh);

        struct history_record history = history_get(&change->txn, new->repo, digest);
        history.pushed = clock_wall_ms();
        history_put(&change->txn, new->repo, digest, history);

        /* Without a tag, it may be one platform of an index that will be pushed next. */
        if (!new->tag_count)
            hold_add(change->store, new->repo, digest, PUSH_GRACE, true);
    } else {
        children_put(&change->txn, new->repo, digest, new->cached);
    }
    link.flags = (link.flags & LINK_BLOB) | LINK_MANIFEST;
    TEXT_COPY(link.media_type, new->document->media_type);
    link_put(change, new->repo, digest, &link);
    for (size_t i = 0; i < new->tag_count; i++)
        tag_put(change, new->repo, new->tags[i], digest);
    return true;
}

/* `growth` is what it adds to the index beyond an ordinary change. */
static bool store_manifest(struct store *store, const struct new_manifest *new, uint64_t growth,
                           struct error *err)
{
    if (!space_reserve(store, growth, err))
        return false;

    const struct buf *body = &new->document->body;
    AUTO(blob_writer_drop) struct blob_writer *writer = blob_writer_new(store, new->repo, err);
    bool ok =
        writer && blob_writer_reserve(writer, body->length, err) &&
        blob_writer_write(writer, body->data, body->length, 0, err) &&
        blob_writer_commit(writer, &new->document->digest, body->length, index_manifest, new, err);
    space_release(store, growth);
    return ok;
}

bool repository_cache_manifest(struct store *store, const struct repo *repo,
                               const struct document *document, const char *tag, struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct new_manifest new = { repo, document, NULL, &tag, tag != NULL, &manifest };
    struct error ignored; /* one of an unknown kind is cached too, and names nothing */

    manifest_parse(document->body.data, document->body.length, &manifest, &ignored);
    return store_manifest(store, &new, manifest.child_count * INDEX_ENTRY_SIZE, err);
}

bool repository_push_manifest(struct store *store, const struct repo *repo,
                              const struct document *document, const struct manifest *manifest,
                              const struct strings *tags, struct error *err)
{
    struct new_manifest new = { repo, document, manifest, (const char *const *)tags->items,
                                tags->count };

    /* A referrer's annotations are copied into the index, and may be as large as the manifest. */
    return store_manifest(
        store, &new, manifest->subject.algorithm ? space_charge(document->body.length) : 0, err);
}

static bool find_unused(struct change *change, const struct repo *repo, const struct digest *digest,
                        enum link_flag kind, struct link_record *link, struct error *err)
{
    const char *what = kind == LINK_BLOB ? "blob" : "manifest";
    const char *user = kind == LINK_BLOB ? "a manifest names it; delete that first"
                                         : "an index or a pin names it; delete that first";

    if (!link_get(&change->txn, repo, digest, link) || !(link->flags & kind))
        return fail_missing(&change->txn, repo, what, digest_text(digest).text, err);
    return link->uses == 0 ||
           fail(err, ERR_IN_USE, "%s %s of %s cannot be deleted while %s", what,
                digest_text(digest).text, repo_text(repo).text,
                repo_is_local(repo) ? user : "it is pinned" FIX "unpin the image first");
}

bool repository_delete_blob(struct store *store, const struct repo *repo,
                            const struct digest *digest, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct link_record link;

    change_begin(store, &change);
    if (!find_unused(&change, repo, digest, LINK_BLOB, &link, err))
        return false;
    derived_remove(&change, repo, digest);
    link.flags &= LINK_MANIFEST;
    link_put(&change, repo, digest, &link);
    return change_commit(&change, err);
}

bool repository_delete_manifest(struct store *store, const struct repo *repo,
                                const struct digest *digest, struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };
    struct link_record link;

    change_begin(store, &change);
    if (!find_unused(&change, repo, digest, LINK_MANIFEST, &link, err))
        return false;
    manifest_remove(&change, repo, digest);
    if (repo_is_local(repo))
        attachments_remove(&change, repo, digest);
    return change_commit(&change, err);
}

bool repository_delete_tag(struct store *store, const struct repo *repo, const char *name,
                           struct error *err)
{
    AUTO(change_drop) struct change change = { 0 };

    change_begin(store, &change);
    if (!tag_remove(&change, repo, name))
        return fail_missing(&change.txn, repo, "tag", name, err);
    return change_commit(&change, err);
}
