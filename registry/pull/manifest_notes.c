#include "registry/pull/manifest_notes.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/pull/manifest_store.h"
#include "storage/answers.h"

/* A tag that a HEAD has resolved is stored with its manifest if that is fetched within this time.
 * Otherwise the note stands for the tag until it is next checked. */
#define AWAITED_LIFETIME MINUTE
#define MAX_AWAITED 1024 /* manifests */
#define MAX_AWAITED_TAGS 16

static char *note_key(const struct reference *reference)
{
    return xformat("manifest %s", reference_text(reference).text);
}

struct manifest_note note_read(struct cache *cache, const struct repo *repo,
                               const struct reference *reference)
{
    AUTO(drop_str) char *key = note_key(reference);
    AUTO(answer_drop) struct answer answer = { 0 };
    struct error ignored;

    if (!answer_get(cache->store, repo, key, &answer))
        return (struct manifest_note){ NOTE_NONE };
    if (!answer.found)
        return (struct manifest_note){ NOTE_MISSING };

    struct manifest_note note = { .written = answer.checked };
    json_auto_t *fields = json_decode(answer.body.data, answer.body.length, 0, NULL);
    const char *digest = json_member(fields, "digest"), *type = json_member(fields, "mediaType");

    note.head.size = (uint64_t)json_integer_value(json_object_get(fields, "size"));
    if (digest && digest_parse(digest, &note.head.digest, &ignored) &&
        media_type_parse(type, note.head.media_type))
        note.kind = NOTE_HEAD;
    return note;
}

const char *parse_attached_tag(const char *tag, struct digest *subject)
{
    const char *hex = text_after(tag, "sha256-");

    *subject = (struct digest){ DIGEST_SHA256 };
    return hex && strlen(hex) >= 64 && hex_decode(subject->bytes, hex, 32) ? hex + 64 : NULL;
}

void note_write(struct cache *cache, const struct repo *repo, const struct reference *reference,
                const struct manifest_head *head)
{
    AUTO(drop_str) char *key = note_key(reference);
    json_auto_t *fields =
        head ? json_pack("{ss ss sI}", "digest", digest_text(&head->digest).text, "mediaType",
                         head->media_type, "size", (json_int_t)head->size)
             : NULL;
    AUTO(drop_str) char *text = head ? must(json_dumps(fields, JSON_COMPACT)) : NULL;
    struct digest subject;

    answer_put(cache->store, repo, key,
               parse_attached_tag(reference->tag, &subject) ? &subject : NULL, head != NULL, text,
               text ? strlen(text) : 0);
}

void note_delete(struct cache *cache, const struct repo *repo, const struct reference *reference)
{
    AUTO(drop_str) char *key = note_key(reference);

    answer_forget(cache->store, repo, key);
}

bool is_known_missing(struct cache *cache, const struct repo *repo, const struct digest *digest)
{
    return note_read(cache, repo, &(struct reference){ .digest = *digest }).kind == NOTE_MISSING;
}

static char *awaited_key(const struct repo *repo, const struct digest *digest)
{
    return xformat("%s %s", repo_text(repo).text, digest_text(digest).text);
}

static void awaited_free(void *tags)
{
    if (tags)
        strings_drop(tags);
    free(tags);
}

void manifests_forget(struct cache *cache)
{
    table_clear(&cache->awaited, awaited_free);
}

void await_manifest(struct cache *cache, const struct repo *repo, const char *tag,
                    const struct digest *digest)
{
    AUTO(drop_str) char *key = awaited_key(repo, digest);

    LOCKED(&cache->lock);
    if (cache->awaited.count >= MAX_AWAITED)
        manifests_forget(cache);

    struct strings *tags = table_get(&cache->awaited, key);
    if (!tags)
        table_put(&cache->awaited, key, tags = xalloc(sizeof *tags));
    if (tags->count < MAX_AWAITED_TAGS && !strings_contain(tags, tag))
        strings_add(tags, tag);
}

void tag_awaited(struct cache *cache, const struct repo *repo, const struct digest *digest)
{
    AUTO(drop_str) char *key = awaited_key(repo, digest);

    pthread_mutex_lock(&cache->lock);
    struct strings *tags = table_remove(&cache->awaited, key);
    pthread_mutex_unlock(&cache->lock);

    for (size_t i = 0; tags && i < tags->count; i++) {
        struct reference reference = { 0 };

        TEXT_COPY(reference.tag, tags->items[i]);

        struct manifest_note note = note_read(cache, repo, &reference);
        if (note.kind != NOTE_HEAD || !digest_equal(&note.head.digest, digest) ||
            clock_wall_ms() - note.written > AWAITED_LIFETIME)
            continue;
        manifest_store_put_tag(cache, repo, reference.tag, digest);
        note_delete(cache, repo, &reference);
    }
    awaited_free(tags);
}
