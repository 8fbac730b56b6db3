/* Checks that the store has what the safety of deletions rests on: reads and listings that show
 * the latest write, and signed requests that expire. */
#include <string.h>

#include "registry/bucket/marks.h"
#include "registry/bucket/private.h"

/* The probe of a store whose clock runs at all is long over by then. */
#define PROBE_LIFETIME (5 * MINUTE)

struct probe {
    struct bucket *bucket;
    struct object_key key;
    int64_t written; /* as it was last listed, or 0 if it was not */
};

static bool fail_unsafe(const struct probe *probe, const char *what, struct error *err)
{
    return fail(err, ERR_UNAVAILABLE,
                "the store of the bucket %s %s, so images could be lost" FIX
                "use a store with strong consistency, and no cache in front of it",
                probe->bucket->config->s3.bucket, what);
}

static bool note_probe(void *arg, const struct s3_entry *entry, UNUSED struct error *err)
{
    struct probe *probe = arg;

    if (text_equal(entry->name, probe->key.text + strlen(PROBES)))
        probe->written = entry->written;
    return true;
}

/* `wanted` is NULL if the object should be gone. `otherwise` describes a read that differs. */
static bool expect(struct probe *probe, const char *wanted, const char *otherwise,
                   struct error *err)
{
    struct s3 *s3 = probe->bucket->s3;
    AUTO(buf_drop) struct buf text = { 0 };

    probe->written = 0;
    if ((!s3_get(s3, probe->key.text, KIB, S3_PATIENT, &text, err) && err->kind != ERR_NOT_FOUND) ||
        !s3_list(s3, &(struct s3_listing){ PROBES, .visit = note_probe, .arg = probe }, err))
        return false;
    if (!text_equal(text.data, wanted))
        return fail_unsafe(probe, otherwise, err);
    return !wanted == !probe->written ||
           fail_unsafe(probe, "gives listings that are out of date", err);
}

static bool write_and_expect(struct probe *probe, const char *text, struct error *err)
{
    return s3_put_text(probe->bucket->s3, probe->key.text, text, err) &&
           expect(probe, text, "does not give back what was just written", err);
}

static bool delete_too_late(struct probe *probe, struct error *err)
{
    bool accepted =
        s3_delete_within(probe->bucket->s3, probe->key.text, probe->written - MINUTE, SECOND, err);

    if (!accepted && err->upstream_status / 100 != 4)
        return false;
    return expect(probe, "second", "accepts a signed request after it has expired", err);
}

bool bucket_check(struct bucket *bucket, struct error *err)
{
    struct probe probe = { bucket, unique_key(PROBES) };

    if (!write_and_expect(&probe, "first", err) || !write_and_expect(&probe, "second", err) ||
        !delete_too_late(&probe, err) ||
        !s3_delete_within(bucket->s3, probe.key.text, probe.written, PROBE_LIFETIME, err) ||
        !expect(&probe, NULL, "still has what was just deleted", err)) {
        s3_discard(bucket->s3, probe.key.text);
        return false;
    }
    if (!bucket->checked && !bucket_adopt(bucket, err))
        return false;
    bucket->checked = true;
    return true;
}

bool bucket_check_once(struct bucket *bucket, struct error *err)
{
    return bucket->checked || bucket_check(bucket, err);
}
