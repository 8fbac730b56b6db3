#include "registry/pull/grants.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "storage/answers.h"

#define GRANT_LIFETIME MINUTE /* or auth.token_ttl, if that is shorter */
#define RECHECK_INTERVAL (10 * SECOND)

/* How long a yes counts while the upstream cannot be asked. A node that is replaced in an outage
 * pulls images that were last pulled weeks ago. */
#define OUTAGE_LIFETIME (30 * (24 * HOUR))

#define STORE_INTERVAL HOUR /* between writes of a yes that is confirmed again and again */
#define IDLE_LIFETIME HOUR  /* in memory, once that is half full */
#define MAX_GRANTS 10000
#define HASH_ITERATIONS 100000

struct grant {
    enum { ALLOWED, REFUSED, NEEDLESS, UNKNOWN } answer; /* UNKNOWN: the store has no yes */
    int64_t answered, stored;                            /* clock_wall_ms() */
    int64_t recheck_at;
};

struct digest_text grant_key(const struct cache *cache, const struct repo *repo, const char *login)
{
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);
    struct repo_text name = repo_text(repo);

    hasher_add(hasher, cache->salt, sizeof cache->salt);
    hasher_add(hasher, name.text, strlen(name.text) + 1);
    if (login)
        hasher_add(hasher, login, strlen(login) + 1);

    struct digest hash = hasher_result(hasher);
    return digest_text(&hash);
}

/* The key must be found again from the login alone, so its salt is the repository and the user. */
static char *stored_key(const struct repo *repo, const char *login)
{
    if (!login)
        return xstrdup("grant anonymous");

    AUTO(drop_secret)
    char *salt = xformat("stowage %s %.*s", repo_text(repo).text, (int)strcspn(login, ":"), login);
    uint8_t hash[32];
    char hex[2 * sizeof hash + 1];

    if (!PKCS5_PBKDF2_HMAC(login, (int)strlen(login), (const uint8_t *)salt, (int)strlen(salt),
                           HASH_ITERATIONS, EVP_sha256(), sizeof hash, hash))
        abort();
    hex_encode(hex, hash, sizeof hash);
    return xformat("grant %s", hex);
}

/* Needs the lock. NULL if there is none and the table is full. */
static struct grant *find_or_add(struct cache *cache, const char *key)
{
    struct grant *grant = table_get(&cache->grants, key);

    if (!grant && cache->grants.count < MAX_GRANTS)
        table_put(&cache->grants, key, grant = xalloc(sizeof *grant));
    return grant;
}

/* Needs the lock. */
static int64_t next_check(const struct cache *cache, int64_t interval)
{
    return clock_ms() + MIN(interval, cache->config->auth.token_ttl);
}

enum grant_state grant_state(struct cache *cache, const struct repo *repo, const char *login)
{
    struct digest_text key = grant_key(cache, repo, login);

    LOCKED(&cache->lock);
    const struct grant *grant = table_get(&cache->grants, key.text);

    if (!grant || grant->answer == REFUSED || grant->answer == UNKNOWN)
        return GRANT_NONE;
    if (grant->answer == NEEDLESS)
        return clock_ms() < grant->recheck_at ? GRANT_NEEDLESS : GRANT_NONE;
    return clock_ms() < grant->recheck_at ? GRANT_GOOD : GRANT_OLD;
}

/* Returns whether the yes is due to be stored. */
static bool remember_yes(struct cache *cache, const char *key)
{
    int64_t now = clock_wall_ms();

    LOCKED(&cache->lock);
    struct grant *grant = find_or_add(cache, key);
    bool due = !grant || llabs(now - grant->stored) >= STORE_INTERVAL;

    if (grant)
        *grant = (struct grant){ ALLOWED, now, due ? now : grant->stored,
                                 next_check(cache, GRANT_LIFETIME) };
    return due;
}

static bool is_refused(struct cache *cache, const char *key)
{
    LOCKED(&cache->lock);
    const struct grant *grant = table_get(&cache->grants, key);

    return grant && grant->answer != ALLOWED;
}

bool grant_allow(struct cache *cache, const struct repo *repo, const char *login,
                 const struct digest *manifest)
{
    struct digest_text key = grant_key(cache, repo, login);

    if (!remember_yes(cache, key.text))
        return false;

    AUTO(drop_str) char *stored = stored_key(repo, login);
    answer_put(cache->store, repo, stored, manifest, true, NULL, 0);
    if (is_refused(cache, key.text)) /* while the login was being hashed */
        answer_forget(cache->store, repo, stored);
    return true;
}

/* Returns false if the login was already known to be refused. */
static bool remember_no(struct cache *cache, const char *key, bool needless)
{
    LOCKED(&cache->lock);
    struct grant *grant = find_or_add(cache, key);
    bool news = !grant || grant->answer == ALLOWED || grant->answer == UNKNOWN;

    if (grant)
        *grant = (struct grant){ needless ? NEEDLESS : REFUSED, clock_wall_ms(), 0,
                                 next_check(cache, GRANT_LIFETIME) };
    return news;
}

bool grant_revoke(struct cache *cache, const struct repo *repo, const char *login,
                  bool *was_accepted)
{
    AUTO(answer_drop) struct answer answer = { 0 };

    *was_accepted = false;
    if (!remember_no(cache, grant_key(cache, repo, login).text, false))
        return false;

    LOCKED(&cache->login_hashing);
    AUTO(drop_str) char *stored = stored_key(repo, login);
    *was_accepted = answer_get(cache->store, repo, stored, &answer);
    answer_forget(cache->store, repo, stored);
    return true;
}

void grant_mark_needless(struct cache *cache, const struct repo *repo, const char *login)
{
    remember_no(cache, grant_key(cache, repo, login).text, true);
}

static bool is_recent(int64_t answered)
{
    return clock_wall_ms() - answered < OUTAGE_LIFETIME;
}

/* False if memory has no record. */
static bool find_in_memory(struct cache *cache, const char *key, struct grant_answer *out)
{
    LOCKED(&cache->lock);
    const struct grant *grant = table_get(&cache->grants, key);

    *out = (struct grant_answer){ 0 };
    if (grant && grant->answer != UNKNOWN && is_recent(grant->answered))
        *out = (struct grant_answer){ grant->answered, grant->answer == ALLOWED };
    return grant;
}

static struct grant_answer load(struct cache *cache, const struct repo *repo, const char *login,
                                const char *key)
{
    AUTO(drop_str) char *stored = stored_key(repo, login);
    AUTO(answer_drop) struct answer answer = { 0 };
    bool allowed = answer_get(cache->store, repo, stored, &answer) && is_recent(answer.checked);

    LOCKED(&cache->lock);
    struct grant *grant = find_or_add(cache, key);

    if (grant && grant->answered) /* the upstream has answered meanwhile */
        return (struct grant_answer){ grant->answered, grant->answer == ALLOWED };
    if (grant)
        *grant = allowed ? (struct grant){ ALLOWED, answer.checked, answer.checked }
                         : (struct grant){ UNKNOWN, clock_wall_ms() };
    return (struct grant_answer){ allowed ? answer.checked : 0, allowed };
}

struct grant_answer grant_last_answer(struct cache *cache, const struct repo *repo,
                                      const char *login)
{
    struct digest_text key = grant_key(cache, repo, login);
    struct grant_answer answer;

    if (find_in_memory(cache, key.text, &answer))
        return answer;
    if (!login)
        return load(cache, repo, NULL, key.text);

    /* Of many clients with one login, only the first has to hash it. */
    LOCKED(&cache->login_hashing);
    return find_in_memory(cache, key.text, &answer) ? answer : load(cache, repo, login, key.text);
}

void grant_postpone_check(struct cache *cache, const struct repo *repo, const char *login)
{
    struct digest_text key = grant_key(cache, repo, login);

    LOCKED(&cache->lock);
    struct grant *grant = table_get(&cache->grants, key.text);

    if (grant && grant->answer == ALLOWED)
        grant->recheck_at = next_check(cache, RECHECK_INTERVAL);
}

static bool keep_grant(UNUSED const char *key, void *value, void *crowded)
{
    const struct grant *grant = value;
    int64_t idle_lifetime = grant->answer == ALLOWED ? IDLE_LIFETIME : GRANT_LIFETIME;

    if (clock_wall_ms() - grant->answered < (*(bool *)crowded ? idle_lifetime : OUTAGE_LIFETIME))
        return true;
    free(value);
    return false;
}

void grants_expire(struct cache *cache)
{
    LOCKED(&cache->lock);
    table_filter(&cache->grants, keep_grant, &(bool){ cache->grants.count > MAX_GRANTS / 2 });
}
