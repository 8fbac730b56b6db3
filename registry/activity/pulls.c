/* Groups requests into pulls. The protocol has no such thing, so a pull is taken to be one node's
 * requests for one repository, from a manifest up to the next manifest that follows blobs. */
#include <stdlib.h>
#include <string.h>

#include "registry/activity/private.h"

#define PULL_LIFETIME HOUR

/* A pull with no open request counts as running for this long, as the next is usually coming. */
#define SETTLE_TIME SECOND

struct transfer {
    LIST_ENTRY(transfer) link;
    struct pull *pull;
    const struct meter *meter;
    struct digest digest;
};

struct pull {
    TAILQ_ENTRY(pull) link;
    LIST_HEAD(, transfer) transfers;
    struct pull_record record; /* without the transfers that are open */
    int64_t busy_since_us;     /* while there are any */
    bool has_blobs, is_listed, has_failed;
    struct digest failed_blob; /* a retry of which makes up for the failure */
    uint64_t unsent;           /* of that blob */
};

struct pull_key {
    char text[sizeof(struct node_name) + sizeof(struct repo)];
};

static void make_key(struct pull_key *key, const char *node, const struct repo *repo)
{
    char *end = mempcpy(key->text, node, strnlen(node, sizeof(struct node_name) - 1));

    *end++ = ' ';
    end = stpcpy(end, repo->host);
    *end++ = ' ';
    stpcpy(end, repo->name);
}

/* All of the static functions from here on need the lock. */

/* A pull that still has transfers is freed by the last of them. */
static void forget(struct activity_log *log, struct pull *pull)
{
    struct pull_key key;

    make_key(&key, pull->record.node.text, &pull->record.repo);
    if (table_get(&log->open_pulls, key.text) == pull)
        table_remove(&log->open_pulls, key.text);
    TAILQ_REMOVE(&log->pulls, pull, link);
    log->pull_count--;
    pull->is_listed = false;
    if (LIST_EMPTY(&pull->transfers))
        free(pull);
}

static void touch(struct activity_log *log, struct pull *pull, int64_t now)
{
    pull->record.active_at = now;
    if (!pull->is_listed)
        return;
    TAILQ_REMOVE(&log->pulls, pull, link);
    TAILQ_INSERT_HEAD(&log->pulls, pull, link);
}

/* Forgets one pull if it has expired or the list is full. A long transfer is what the operator
 * wants to see, so a pull with one is forgotten last. */
static void make_room(struct activity_log *log, int64_t now)
{
    struct pull *oldest;

    for (size_t spared = 0; (oldest = TAILQ_LAST(&log->pulls, pull_list)); spared++) {
        if (log->pull_count < MAX_PULLS && now - oldest->record.active_at <= PULL_LIFETIME)
            return;
        if (LIST_EMPTY(&oldest->transfers) || spared == MAX_PULLS) {
            forget(log, oldest);
            return;
        }
        touch(log, oldest, now);
    }
}

static struct pull *start_pull(struct activity_log *log, const struct pull_key *key,
                               const struct pull_request *request, int64_t started)
{
    struct pull *pull = xalloc(sizeof *pull);

    make_room(log, started);
    TEXT_COPY(pull->record.node.text, request->node);
    pull->record.repo = *request->repo;
    pull->record.started = started;
    pull->is_listed = true;
    TAILQ_INSERT_HEAD(&log->pulls, pull, link);
    log->pull_count++;
    table_put(&log->open_pulls, key->text, pull);
    return pull;
}

static struct pull *find_open(struct activity_log *log, const struct pull_key *key, int64_t now)
{
    struct pull *pull = table_get(&log->open_pulls, key->text);

    return pull && (!LIST_EMPTY(&pull->transfers) || now - pull->record.active_at < PULL_GAP)
               ? pull
               : NULL;
}

void activity_note_manifest(struct activity_log *log, const struct pull_request *request,
                            int64_t took_us, bool was_asked)
{
    const char *tag = request->reference->digest.algorithm ? NULL : request->reference->tag;
    int64_t now = clock_ms();
    struct pull_key key;

    make_key(&key, request->node, request->repo);

    LOCKED(&log->pulls_lock);
    struct pull *pull = find_open(log, &key, now);
    bool is_other_tag = pull && tag && !text_equal(tag, pull->record.reference.text);

    if (!pull || (pull->has_blobs && (is_other_tag || LIST_EMPTY(&pull->transfers))))
        pull = start_pull(log, &key, request, now - took_us / 1000);
    if (is_other_tag || !*pull->record.reference.text)
        pull->record.reference = reference_text(request->reference);
    if (!pull->has_blobs) {
        pull->has_failed = request->error;
        pull->record.busy_us += took_us;
        pull->record.reading.waited_us[was_asked ? PACE_UPSTREAM : PACE_CLIENT] += took_us;
    }
    touch(log, pull, now);
}

struct transfer *activity_begin_transfer(struct activity_log *log,
                                         const struct pull_request *request,
                                         const struct meter *meter, bool is_continuation)
{
    struct transfer *transfer = xalloc(sizeof *transfer);
    int64_t now_us = clock_us(), now = now_us / 1000;
    struct pull_key key;

    make_key(&key, request->node, request->repo);

    LOCKED(&log->pulls_lock);
    struct pull *pull = find_open(log, &key, now) ?: start_pull(log, &key, request, now);

    *transfer = (struct transfer){ .pull = pull, meter, request->reference->digest };
    if (!pull->has_blobs || digest_equal(&pull->failed_blob, &transfer->digest)) {
        is_continuation |= pull->has_blobs && pull->has_failed;
        pull->has_failed = false;
        pull->unsent = 0;
    }
    if (LIST_EMPTY(&pull->transfers))
        pull->busy_since_us = now_us;
    LIST_INSERT_HEAD(&pull->transfers, transfer, link);
    pull->has_blobs = true;
    pull->record.layers += !is_continuation;
    touch(log, pull, now);
    return transfer;
}

/* Returns how many of the reply's bytes have not been sent. */
static uint64_t add_transfer(struct pull_record *record, const struct transfer *transfer)
{
    struct meter_reading reading = { 0 };

    meter_read(transfer->meter, &reading);
    reading_add(&record->reading, &reading);

    uint64_t sent = reading_bytes(&reading), size = transfer->meter->size;
    record->size += sent;
    return size - MIN(size, sent);
}

struct digest_text activity_end_transfer(struct activity_log *log, struct transfer **pointer,
                                         bool is_complete)
{
    AUTO(drop_mem) struct transfer *transfer = TAKE(*pointer);
    struct pull *pull = transfer->pull;
    int64_t now_us = clock_us();

    LOCKED(&log->pulls_lock);
    struct digest_text reference = pull->record.reference;
    uint64_t unsent = add_transfer(&pull->record, transfer);

    if (!is_complete && !pull->has_failed) {
        pull->has_failed = true;
        pull->failed_blob = transfer->digest;
        pull->unsent = unsent;
    }
    touch(log, pull, now_us / 1000);
    LIST_REMOVE(transfer, link);
    if (LIST_EMPTY(&pull->transfers))
        pull->record.busy_us += now_us - pull->busy_since_us;
    if (LIST_EMPTY(&pull->transfers) && !pull->is_listed)
        free(pull);
    return reference;
}

static struct pull_record record_of(const struct pull *pull, int64_t now_us)
{
    struct pull_record record = pull->record;
    const struct transfer *transfer;
    uint64_t unsent = pull->unsent;

    LIST_FOREACH (transfer, &pull->transfers, link)
        unsent += add_transfer(&record, transfer);
    record.size += unsent;
    if (!LIST_EMPTY(&pull->transfers)) {
        record.busy_us += now_us - pull->busy_since_us;
        record.active_at = now_us / 1000;
        record.state = PULL_RUNNING;
    } else if (pull->has_failed) {
        record.state = PULL_FAILED;
    } else {
        record.state = now_us / 1000 - record.active_at < SETTLE_TIME ? PULL_RUNNING : PULL_DONE;
    }
    return record;
}

void pulls_copy(struct activity_log *log, size_t limit, struct snapshot *out)
{
    const struct pull *pull;

    LOCKED(&log->pulls_lock);
    int64_t now_us = clock_us();

    /* Those with an open transfer come first, in case the limit is reached. */
    for (int is_idle = 0; is_idle <= 1; is_idle++) {
        TAILQ_FOREACH (pull, &log->pulls, link) {
            if (LIST_EMPTY(&pull->transfers) != is_idle)
                continue;
            if (out->pull_count == limit ||
                (is_idle && now_us / 1000 - pull->record.active_at > PULL_LIFETIME))
                break;

            struct pull_record record = record_of(pull, now_us);
            APPEND(out->pulls, out->pull_count, record);
        }
    }
}

void pulls_clear(struct activity_log *log)
{
    for (struct pull *pull = TAILQ_FIRST(&log->pulls), *next; pull; pull = next) {
        next = TAILQ_NEXT(pull, link);
        free(pull);
    }
    table_clear(&log->open_pulls, NULL);
}
