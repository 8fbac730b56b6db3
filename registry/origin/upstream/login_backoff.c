#include "registry/origin/upstream/login_backoff.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/oci/digest.h"
#include "common/table.h"

#define REFUSALS_TO_STOP 2
#define SUSPECT_PATIENCE_FACTOR 3 /* once a login has been refused */
#define LONGEST_DELAY_FACTOR 30

struct refused_scope {
    uint32_t scope;
    unsigned refusals;
    int64_t retry_at;
};

struct login_record {
    struct digest_text key;
    int64_t used_at;
    unsigned attempts, waiters;
    int64_t first_attempt_at; /* of those in progress */
    bool verified;            /* one of those has ended, and was not refused */

    unsigned refusals; /* in a row */
    int64_t retry_at;
    struct refused_scope refused_scopes[8];
    uint32_t accepted_scopes[64]; /* a ring */
    size_t accepted_count;
};

struct login_backoff {
    int64_t first_delay;
    uint8_t salt[32];
    pthread_mutex_t lock;
    pthread_cond_t ended;
    struct table records;
};

struct login_backoff *login_backoff_new(int64_t first_delay)
{
    struct login_backoff *backoff = xalloc(sizeof *backoff);

    backoff->first_delay = first_delay;
    random_bytes(backoff->salt, sizeof backoff->salt);
    return backoff;
}

void login_backoff_drop(struct login_backoff **backoff)
{
    AUTO(drop_mem) struct login_backoff *self = TAKE(*backoff);

    if (self)
        table_clear(&self->records, free);
}

static uint32_t scope_hash(const char *scope)
{
    struct digest digest = digest_of(DIGEST_SHA256, scope, strlen(scope));
    uint32_t hash;

    memcpy(&hash, digest.bytes, sizeof hash);
    return hash;
}

static bool find_oldest(UNUSED const char *key, void *value, void *arg)
{
    struct login_record *record = value, **oldest = arg;

    if (!record->attempts && !record->waiters && (!*oldest || record->used_at < (*oldest)->used_at))
        *oldest = record;
    return true;
}

static struct login_record *record_get(struct login_backoff *backoff, const struct digest_text *key)
{
    struct login_record *record = table_get(&backoff->records, key->text), *oldest = NULL;

    if (record)
        return record;
    if (backoff->records.count >= LOGIN_BACKOFF_MAX_LOGINS)
        table_filter(&backoff->records, find_oldest, &oldest);
    if (oldest)
        free(table_remove(&backoff->records, oldest->key.text));
    record = xalloc(sizeof *record);
    record->key = *key;
    table_put(&backoff->records, key->text, record);
    return record;
}

static bool fail_as_refused(int64_t left, struct error *err)
{
    return fail(err, ERR_UNAUTHORIZED,
                "login refused earlier, and not sent again for %d s or until the secret changes, "
                "so that the account is not locked",
                (int)howmany(left, SECOND));
}

static bool wait_for_turn(struct login_backoff *backoff, struct login_record *record,
                          const struct login_query *query, uint32_t scope, struct error *err)
{
    int64_t began_at = record->first_attempt_at;

    for (;;) {
        int64_t now = clock_ms(), retry_at = record->retry_at;

        for (size_t i = 0; i < LENGTH(record->refused_scopes); i++)
            if (record->refused_scopes[i].scope == scope)
                retry_at = MAX(retry_at, record->refused_scopes[i].retry_at);
        if (now < retry_at)
            return fail_as_refused(retry_at - now, err);
        if (!record->attempts || record->verified)
            return true;
        if (now >= began_at + query->max_wait * (record->refusals ? SUSPECT_PATIENCE_FACTOR : 1))
            return record->refusals < REFUSALS_TO_STOP || fail_as_refused(SECOND, err);
        if (!deadline_wait(query->deadline, &backoff->ended, &backoff->lock,
                           "another request's login", err))
            return false;
    }
}

bool login_backoff_begin(struct login_backoff *backoff, const struct login_query *query,
                         struct login_attempt *attempt, struct error *err)
{
    const char *parts[] = { query->registry, query->login->username, query->login->secret };
    struct digest_text key =
        digest_of_texts(backoff->salt, sizeof backoff->salt, parts, LENGTH(parts));
    uint32_t scope = scope_hash(query->scope);

    if (attempt->record && attempt->scope == scope &&
        text_equal(attempt->record->key.text, key.text))
        return true;
    login_backoff_end(backoff, attempt, LOGIN_UNKNOWN);

    LOCKED(&backoff->lock);
    struct login_record *record = record_get(backoff, &key);

    if (!record->attempts && !record->waiters)
        record->verified = false;
    record->used_at = clock_ms();
    record->waiters++;
    bool admitted = wait_for_turn(backoff, record, query, scope, err);
    record->waiters--;
    if (!admitted)
        return false;
    if (record->attempts++ == 0)
        record->first_attempt_at = clock_ms();
    *attempt = (struct login_attempt){ record, scope };
    return true;
}

static int64_t delay_after(const struct login_backoff *backoff, unsigned refusals)
{
    return backoff->first_delay * MIN(1 << 2 * MIN(refusals - 1, 8), LONGEST_DELAY_FACTOR);
}

/* Returns the scope's entry. A new one replaces the entry that expires first. */
static struct refused_scope *refused_scope_get(struct login_record *record, uint32_t scope)
{
    struct refused_scope *soonest = record->refused_scopes;

    for (size_t i = 0; i < LENGTH(record->refused_scopes); i++) {
        if (record->refused_scopes[i].scope == scope)
            return &record->refused_scopes[i];
        if (record->refused_scopes[i].retry_at < soonest->retry_at)
            soonest = &record->refused_scopes[i];
    }
    *soonest = (struct refused_scope){ .scope = scope };
    return soonest;
}

static void note_refused(const struct login_backoff *backoff, struct login_record *record,
                         uint32_t scope)
{
    struct refused_scope *refused = refused_scope_get(record, scope);
    int64_t now = clock_ms();

    /* Attempts that were already in progress do not lengthen a delay. */
    if (now < record->retry_at || now < refused->retry_at)
        return;
    /* One scope alone never stops the others, however often it is refused. */
    if (refused->refusals++ == 0 || record->refusals >= REFUSALS_TO_STOP)
        record->refusals++;
    refused->retry_at = now + delay_after(backoff, refused->refusals);
    if (record->refusals < REFUSALS_TO_STOP)
        return;

    int64_t delay = delay_after(backoff, record->refusals - REFUSALS_TO_STOP + 1);
    record->retry_at = now + delay;
    refused->retry_at = now + delay * 3 / 2; /* so that another scope gets the next try */
}

static bool was_accepted(const struct login_record *record, uint32_t scope)
{
    for (size_t i = 0; i < MIN(record->accepted_count, LENGTH(record->accepted_scopes)); i++)
        if (record->accepted_scopes[i] == scope)
            return true;
    return false;
}

static void note_accepted(struct login_record *record, uint32_t scope)
{
    record->refusals = 0;
    record->retry_at = 0;
    memset(record->refused_scopes, 0, sizeof record->refused_scopes);
    if (!was_accepted(record, scope))
        record->accepted_scopes[record->accepted_count++ % LENGTH(record->accepted_scopes)] = scope;
}

bool login_backoff_end(struct login_backoff *backoff, struct login_attempt *attempt,
                       enum login_result result)
{
    struct login_record *record = TAKE(attempt->record);

    if (!record)
        return false;

    LOCKED(&backoff->lock);
    if (result == LOGIN_FORBIDDEN && was_accepted(record, attempt->scope))
        result = LOGIN_REFUSED;
    if (result == LOGIN_ACCEPTED)
        note_accepted(record, attempt->scope);
    else if (result == LOGIN_REFUSED)
        note_refused(backoff, record, attempt->scope);
    else if (result == LOGIN_FORBIDDEN && !record->accepted_count) /* the password may be wrong */
        refused_scope_get(record, attempt->scope)->retry_at = clock_ms() + backoff->first_delay;
    record->verified = result != LOGIN_REFUSED && record->refusals < REFUSALS_TO_STOP;
    record->attempts--;
    pthread_cond_broadcast(&backoff->ended);
    return result == LOGIN_REFUSED;
}
