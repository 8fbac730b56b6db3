#include "storage/migrate.h"
#include "common/log.h"
#include "storage/links.h"

/* A manifest that is damaged or of an unknown kind names nothing. */
static void add_children(struct store *store, struct txn *txn, const struct repo *repo,
                         const struct digest *digest)
{
    AUTO(drop_str) char *path = xformat("%s/%s", store->options.path, blob_path(digest).text);
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    AUTO(buf_drop) struct buf body = { 0 };
    struct error ignored;

    if (!file_read(path, MANIFEST_MAX_SIZE, &body, &ignored))
        return;

    struct digest actual = digest_of(digest->algorithm, body.data, body.length);
    if (digest_equal(&actual, digest) &&
        manifest_parse(body.data, body.length, &manifest, &ignored))
        children_put(txn, repo, digest, &manifest);
}

/* Version 2 records what cached manifests name, and the reverse of that and of T_SOURCES. It also
 * has push times, and what was pushed before counts as pushed now. */
static void to_version_2(struct store *store, struct txn *txn)
{
    struct digest digest, source;
    struct link_record link;
    int64_t now = clock_wall_ms();
    struct repo repo;

    for (struct key at = { 0 }; txn_next(txn, T_REPOS, key_text(NULL, "/"), &at, NULL);)
        txn_put(txn, T_HISTORY, at, &now, sizeof now);
    for (struct key at = { 0 }; txn_next(txn, T_LINKS, (struct key){ 0 }, &at, NULL);) {
        key_read_digest(&at, key_read_repo(&at, 0, &repo), &digest);
        if (!repo_is_local(&repo) && link_get(txn, &repo, &digest, &link) &&
            (link.flags & (LINK_MANIFEST | LINK_DERIVED)) == LINK_MANIFEST)
            add_children(store, txn, &repo, &digest);
    }
    for (struct key at = { 0 }; txn_next(txn, T_SOURCES, (struct key){ 0 }, &at, NULL);) {
        size_t count;
        AUTO(drop_mem) struct digest *parts = digests_get(txn, T_SOURCES, at, &count);

        key_read_digest(&at, key_read_digest(&at, key_read_repo(&at, 0, &repo), &digest), &source);
        derivation_put(txn, &repo, &digest, &source,
                       (struct value){ parts, count * sizeof *parts });
    }
}

/* By the version that each step produces. */
static void (*const steps[INDEX_FORMAT + 1])(struct store *, struct txn *) = {
    [2] = to_version_2,
};

void migrate(struct txn *txn, void *store)
{
    struct key key = key_text(NULL, "format");
    uint32_t found = 0, format = INDEX_FORMAT;

    if (txn_get_record(txn, T_META, key, &found, sizeof found) && found < format) {
        log_event(LOG_INFO, "migrating the index", LOG_NUM("from", found), LOG_NUM("to", format));
        for (uint32_t version = found + 1; version <= format; version++)
            steps[version](store, txn);
    }
    txn_update_checksum(txn);

    /* The version is not part of the checksum. */
    if (found != format)
        txn_put(txn, T_META, key, &format, sizeof format);
}
