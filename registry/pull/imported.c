#include "registry/pull/imported.h"

#include <stdlib.h>
#include <string.h>

#include "registry/pull/bucket_cache.h"
#include "registry/pull/manifest_notes.h"
#include "registry/pull/peers/blobs.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"

/* Most pulls are of names that were never imported, and must not each cost a request to the bucket
 * or to other members. */
#define ANSWER_TTL (10 * SECOND)
#define MAX_ANSWERS 4096

enum existence { EXISTS, MISSING, UNKNOWN };

struct existence_answer {
    int64_t asked;
    enum existence existence;
};

static bool recall(struct cache *cache, const struct repo *repo, enum existence *out)
{
    LOCKED(&cache->lock);
    const struct existence_answer *answer = table_get(&cache->imported_names, repo->name);

    if (!answer || clock_ms() - answer->asked >= ANSWER_TTL)
        return false;
    *out = answer->existence;
    return true;
}

/* An answer does not replace one that is newer than its question. */
static void remember(struct cache *cache, const struct repo *repo, struct existence_answer answer)
{
    LOCKED(&cache->lock);
    if (cache->imported_names.count >= MAX_ANSWERS)
        table_clear(&cache->imported_names, free);

    struct existence_answer *kept =
        table_get_or_add(&cache->imported_names, repo->name, sizeof *kept);
    if (answer.asked > kept->asked || answer.existence == EXISTS)
        *kept = answer;
}

void imported_note_push(struct cache *cache, const struct repo *repo)
{
    if (repo_is_imported(repo))
        remember(cache, repo, (struct existence_answer){ clock_ms(), EXISTS });
}

static enum existence ask(struct cache *cache, const struct repo *repo)
{
    struct error err;

    if (!cache->bucket)
        return pushed_add_names(cache, repo, NULL, 0, &(struct strings){ 0 }) ? EXISTS : MISSING;
    return bucket_cache_find_repository(cache, repo, &err) ? EXISTS
           : err.kind == ERR_NOT_FOUND                     ? MISSING
                                                           : UNKNOWN;
}

static bool has_working_upstream(struct cache *cache, const struct repo *named)
{
    AUTO(target_drop) struct target target = { 0 };
    struct upstream_health health;

    if (repo_is_local(named) || !cache_target(cache, named, &target, &(struct error){ 0 }))
        return false;
    upstream_health(target.upstream, &health);
    return !health.down;
}

/* Without an upstream, an outdated no would fail the pull, so the question is asked again. */
static bool exists(struct cache *cache, const struct repo *named, const struct repo *repo)
{
    struct existence_answer answer = { clock_ms() };

    if (repository_exists(cache->store, repo))
        return true;
    if (!cache->bucket && !cache->peers)
        return false;
    if (!recall(cache, repo, &answer.existence) ||
        (answer.existence == MISSING && !has_working_upstream(cache, named))) {
        answer.existence = ask(cache, repo);
        remember(cache, repo, answer);
    }
    return answer.existence == EXISTS;
}

static bool has_manifest(struct cache *cache, const struct repo *repo,
                         const struct reference *reference)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;

    return cache_manifest(cache, &(struct target){ *repo }, reference, &document, &outcome,
                          &(struct error){ 0 });
}

static bool has_blob(struct cache *cache, const struct repo *repo, const struct digest *digest)
{
    struct blob_search search = { repo, digest, "", .everyone = true, .in_repo_only = true };

    if (blob_info(cache->store, repo, digest, &(struct blob_info){ 0 }))
        return true;
    if (cache->bucket)
        return bucket_cache_find_blob(cache, repo, digest, &(struct error){ 0 });
    return cache->peers && peers_find_blob(cache, &search);
}

/* Clients look for signatures during a pull, and must hear at once that there are none. */
static bool is_attachment_tag(struct cache *cache, const struct repo *repo, const char *tag)
{
    struct reference subject = { 0 };

    return parse_attached_tag(tag, &subject.digest) && has_manifest(cache, repo, &subject);
}

static bool has(struct cache *cache, const struct repo *repo, enum upstream_resource resource,
                const struct reference *reference)
{
    if (resource == UPSTREAM_TAGS)
        return true;
    if (resource == UPSTREAM_BLOB)
        return has_blob(cache, repo, &reference->digest);
    return has_manifest(cache, repo, reference) || is_attachment_tag(cache, repo, reference->tag);
}

static bool name_for_imports(const struct repo *named, struct repo *out)
{
    char host[NAME_MAX_LENGTH + 1];
    struct repo upstream = *named;
    struct error ignored;

    if (repo_is_local(named) &&
        (repo_is_imported(named) || !name_looks_hosted(named->name, host) ||
         !repo_make(host, strchr(named->name, '/') + 1, &upstream, &ignored)))
        return false;
    return repo_imported(&upstream, out, &ignored);
}

static bool was_pushed_to(struct cache *cache, const struct repo *named)
{
    return repo_is_local(named) && pushed_exists(cache, named);
}

bool imported_repo_for(struct cache *cache, const struct repo *named, struct repo *out)
{
    return name_for_imports(named, out) && !was_pushed_to(cache, named);
}

bool imported_find(struct cache *cache, const struct repo *named, enum upstream_resource resource,
                   const struct reference *reference, struct repo *out)
{
    struct repo repo;

    if (!name_for_imports(named, &repo) || !exists(cache, named, &repo) ||
        was_pushed_to(cache, named) || !has(cache, &repo, resource, reference))
        return false;
    *out = repo;
    return true;
}
