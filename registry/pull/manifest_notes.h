/* Answers about a manifest that come without one to store: a 404, and the headers of a HEAD. Each
 * is kept as a note under the reference, and is served in an outage as a stale tag is. Threads:
 * any. */
#pragma once

#include "registry/pull/manifest_fetch.h"

struct manifest_note {
    enum { NOTE_NONE, NOTE_MISSING, NOTE_HEAD } kind;
    struct manifest_head head;
    int64_t written;
};

struct manifest_note note_read(struct cache *cache, const struct repo *repo,
                               const struct reference *reference);

/* The manifest that a tag such as sha256-<hex> or sha256-<hex>.sig is attached to. Returns what
 * follows the digest, or NULL for any other tag. */
const char *parse_attached_tag(const char *tag, struct digest *subject);

/* A NULL `head` notes a 404. */
void note_write(struct cache *cache, const struct repo *repo, const struct reference *reference,
                const struct manifest_head *head);

void note_delete(struct cache *cache, const struct repo *repo, const struct reference *reference);

/* A digest that the upstream names in a header and then fails to serve was a wrong header. */
bool is_known_missing(struct cache *cache, const struct repo *repo, const struct digest *digest);

void await_manifest(struct cache *cache, const struct repo *repo, const char *tag,
                    const struct digest *digest);

/* containerd resolves a tag with a HEAD, and then asks for the manifest by its digest. */
void tag_awaited(struct cache *cache, const struct repo *repo, const struct digest *digest);
