#include "registry/origin/upstream/tokens.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/oci/digest.h"
#include "common/table.h"

struct cached_token {
    struct digest_text key;
    char *value;
    int64_t obtained_at; /* clock_us() */
    int64_t renew_at, expires_at, used_at;
    unsigned users;
    bool fetching;
    struct error *failure; /* of the last fetch, or NULL */
    bool failure_is_local;
    int64_t failed_after;
};

struct tokens {
    uint8_t salt[32];
    pthread_mutex_t lock;
    pthread_cond_t fetched;
    struct table entries;
};

struct tokens *tokens_new(void)
{
    struct tokens *tokens = xalloc(sizeof *tokens);

    random_bytes(tokens->salt, sizeof tokens->salt);
    return tokens;
}

static void entry_free(void *value)
{
    struct cached_token *entry = value;

    drop_secret(&entry->value);
    free(entry->failure);
    free(entry);
}

void tokens_drop(struct tokens **tokens)
{
    AUTO(drop_mem) struct tokens *self = TAKE(*tokens);

    if (self)
        table_clear(&self->entries, entry_free);
}

/* Removes what has expired, and finds the least recently used of the rest. */
static bool sweep(UNUSED const char *key, void *value, void *arg)
{
    struct cached_token *entry = value, **oldest = arg;

    if (entry->users)
        return true;
    if (clock_ms() >= entry->expires_at) {
        entry_free(entry);
        return false;
    }
    if (!*oldest || entry->used_at < (*oldest)->used_at)
        *oldest = entry;
    return true;
}

static struct cached_token *entry_get(struct tokens *tokens, const struct digest_text *key)
{
    struct cached_token *entry = table_get(&tokens->entries, key->text), *oldest = NULL;

    if (entry)
        return entry;
    table_filter(&tokens->entries, sweep, &oldest);
    if (oldest && tokens->entries.count >= TOKENS_MAX)
        entry_free(table_remove(&tokens->entries, oldest->key.text));
    entry = xalloc(sizeof *entry);
    entry->key = *key;
    table_put(&tokens->entries, key->text, entry);
    return entry;
}

static bool is_valid(const struct cached_token *entry, const struct token_query *query)
{
    return entry->value && entry->obtained_at > query->not_before && clock_ms() < entry->expires_at;
}

/* The caller holds the lock, which is released during the fetch. */
static bool fetch(struct tokens *tokens, struct cached_token *entry,
                  const struct token_query *query, struct error *err)
{
    struct token token = { 0 };
    int64_t asked_at = clock_ms();

    entry->fetching = true;
    pthread_mutex_unlock(&tokens->lock);
    bool fetched = query->fetch(query->arg, &token, err);
    pthread_mutex_lock(&tokens->lock);
    entry->fetching = false;
    pthread_cond_broadcast(&tokens->fetched);

    drop_mem(&entry->failure);
    if (!fetched) {
        entry->failure = memcpy(xalloc(sizeof *err), err, sizeof *err);
        entry->failure_is_local = query->local && *query->local;
        entry->failed_after = clock_ms() - asked_at;
        return false;
    }
    drop_secret(&entry->value);
    entry->value = token.value;
    entry->obtained_at = clock_us();
    entry->renew_at = asked_at + token.lifetime * 3 / 4;
    entry->expires_at = asked_at + token.lifetime;
    return true;
}

/* Whether a caller that waited for the failed fetch would fail in the same way by itself. */
static bool shares_failure(const struct cached_token *entry, const struct token_query *query)
{
    const struct error *failure = entry->failure;

    if (!failure || failure->kind == ERR_BUSY || failure->kind == ERR_RATE_LIMITED)
        return false;
    return failure->kind != ERR_TIMEOUT || entry->failed_after >= query->max_wait * 3 / 4;
}

static bool obtain(struct tokens *tokens, struct cached_token *entry,
                   const struct token_query *query, struct error *err)
{
    for (bool waited = false;; waited = true) {
        /* One caller renews a token that is getting old, while the others go on using it. */
        if (is_valid(entry, query) && (entry->fetching || clock_ms() < entry->renew_at))
            return true;
        if (!entry->fetching && waited && shares_failure(entry, query)) {
            if (query->local)
                *query->local = entry->failure_is_local;
            *err = *entry->failure;
            return false;
        }
        if (!entry->fetching)
            return fetch(tokens, entry, query, err) ||
                   (err->kind != ERR_UNAUTHORIZED && is_valid(entry, query));
        if (!deadline_wait(query->deadline, &tokens->fetched, &tokens->lock,
                           "the token that another request is fetching", err)) {
            err->kind = ERR_BUSY;
            return false;
        }
    }
}

char *tokens_get(struct tokens *tokens, const struct token_query *query, struct error *err)
{
    const char *parts[] = { query->audience, query->realm, query->service, query->scope,
                            query->login };
    struct digest_text key =
        digest_of_texts(tokens->salt, sizeof tokens->salt, parts, LENGTH(parts));

    LOCKED(&tokens->lock);
    struct cached_token *entry = entry_get(tokens, &key);

    entry->users++;
    bool obtained = obtain(tokens, entry, query, err);
    entry->users--;
    entry->used_at = clock_ms();
    return obtained ? xstrdup(entry->value) : NULL;
}
