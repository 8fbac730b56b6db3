#include "registry/doctor/diagnosis.h"

#include "common/encoding.h"
#include "common/file.h"
#include "registry/doctor/upstream_probe.h"
#include "registry/pull/blob_reader.h"
#include "registry/pull/pushed.h"

#define MAX_CONFIG_SIZE (1 * MIB)
#define MAX_PLATFORMS_TEXT 400
#define LAYERS_MAX_WAIT (20 * SECOND) /* after which no further layer is tried */

/* One traced pull. */
struct diagnosis {
    struct cache *cache;
    struct target target; /* borrows the caller's upstream */
    const struct reference *reference;
    const struct platform *platform;

    json_t *findings;
    struct pull_trace trace;
    bool needs_pods_login;
    struct manifest image;  /* for the platform, once it is found */
    uint64_t size, missing; /* bytes of its blobs, and of those that are not stored */
};

static void diagnosis_drop(struct diagnosis *d)
{
    json_decref(d->findings);
    manifest_drop(&d->image);
}

/* Replaces d->image. `reference` must not point into it. */
static bool load(struct diagnosis *d, const struct reference *reference, struct digest *digest)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;
    struct error err;

    manifest_drop(&d->image);
    if (passthrough_authorize(d->cache, &d->target, UPSTREAM_MANIFEST,
                              reference_text(reference).text, &err) &&
        cache_manifest(d->cache, &d->target, reference, &document, &outcome, &err) &&
        manifest_parse(document.body.data, document.body.length, &d->image, &err)) {
        *digest = document.digest;
        return true;
    }
    d->needs_pods_login = err.kind == ERR_UNAUTHORIZED && d->target.upstream &&
                          upstream_config(d->target.upstream)->passthrough;
    if (d->needs_pods_login) {
        step_skipped(
            d->findings, "login", "give the pod an imagePullSecret for this upstream",
            "with `passthrough` the login is each pod's own, so the rest cannot be checked");
        return false;
    }
    if (err.kind != ERR_NOT_FOUND)
        return step_failed(d->findings, "manifest", "try again, or push the image again", "%s",
                           error_message(&err).text);
    return step_failed(d->findings, "manifest",
                       d->target.upstream ? "check the spelling of the name and the tag"
                                          : "check the spelling, or push the image",
                       "%s has no %s: %s", repo_text(&d->target.repo).text,
                       reference_text(reference).text, error_message(&err).text);
}

/* A config has the same fields as an index's entry. */
static struct platform platform_of_config(json_t *config)
{
    json_auto_t *entry = json_pack("{sO*}", "platform", config);

    return platform_of(&(struct descriptor){ .json = entry });
}

static bool fail_platform(const struct diagnosis *d, const char *offered)
{
    return step_failed(d->findings, "platform",
                       "build the image for this platform too, or keep its pods on matching nodes "
                       "with a nodeSelector for kubernetes.io/arch",
                       "the image is not for %s, only for %s", d->platform->text, offered);
}

static bool load_platform_entry(struct diagnosis *d)
{
    AUTO(buf_drop) struct buf offered = { 0 };

    for (size_t i = 0; i < d->image.child_count; i++) {
        const struct descriptor *child = &d->image.children[i];
        struct platform platform = platform_of(child);
        struct reference reference = { .digest = child->digest };

        if (!*platform.text || platform_matches(d->platform, &platform))
            return load(d, &reference, &(struct digest){ 0 });
        if (!platform_is_unknown(&platform) && offered.length < MAX_PLATFORMS_TEXT)
            buf_printf(&offered, "%s%s", offered.length ? ", " : "", platform.text);
    }
    return fail_platform(d, offered.data ?: "no platform at all");
}

/* Returns NULL if the image's config cannot be read. */
static json_t *read_config(const struct diagnosis *d)
{
    const struct descriptor *config = &d->image.children[0];
    AUTO(blob_reader_close) struct blob_reader *reader = NULL;
    AUTO(buf_drop) struct buf body = { 0 };
    struct error ignored;
    char piece[16 * KIB];
    ssize_t got;

    if (config->size <= MAX_CONFIG_SIZE)
        reader = blob_reader_open(d->cache, &d->target, &config->digest, &ignored);
    if (!reader)
        return NULL;

    AUTO(drop_fd) int fd = blob_reader_take_file(reader);
    uint64_t size = blob_reader_size(reader);

    if (fd >= 0 && size <= MAX_CONFIG_SIZE && !file_read_at(fd, buf_extend(&body, size), size, 0))
        return NULL;
    while (fd < 0 && body.length <= MAX_CONFIG_SIZE &&
           (got = blob_reader_read(reader, piece, sizeof piece, &ignored)) > 0)
        buf_add(&body, piece, (size_t)got);
    return json_decode(body.data, body.length, 0, NULL);
}

static bool check_platform(struct diagnosis *d)
{
    bool has_index = d->image.is_index;

    for (int depth = 0; d->image.is_index; depth++) {
        if (depth == MANIFEST_MAX_NESTING)
            return step_failed(d->findings, "platform", "push the image with a flat index",
                               "its indexes are nested more than %d deep", MANIFEST_MAX_NESTING);
        if (!load_platform_entry(d))
            return false;
    }

    json_auto_t *config = !has_index && d->image.child_count ? read_config(d) : NULL;
    struct platform platform = platform_of_config(config);

    if (!has_index && !*platform.text)
        return step_skipped(d->findings, "platform", NULL,
                            "no config that names one could be read");
    if (*platform.text && !platform_matches(d->platform, &platform))
        return fail_platform(d, platform.text);
    return step_passed(d->findings, "platform", "%s", d->platform->text);
}

static uint64_t add_sizes(uint64_t a, uint64_t b)
{
    return a + MIN(b, UINT64_MAX - a);
}

/* Requests a blob as a pull would, but downloads only its first byte. */
static bool try_blob(struct diagnosis *d, const struct descriptor *blob, struct error *err)
{
    AUTO(upstream_session_drop) struct upstream_session session = { 0 };
    struct digest_text digest = digest_text(&blob->digest);
    enum outcome outcome = OUTCOME_MISS;
    struct blob_info info;
    uint64_t size;

    if (!passthrough_authorize(d->cache, &d->target, UPSTREAM_BLOB, digest.text, err))
        return false;
    if ((!d->target.upstream || blob_info(cache_store(d->cache), NULL, &blob->digest, &info)) &&
        !cache_blob_size(d->cache, &d->target, &blob->digest, &size, &outcome, err))
        return false;
    if (outcome != OUTCOME_MISS)
        return true;

    struct upstream_request request = {
        .resource = UPSTREAM_BLOB,
        .reference = digest.text,
        .ranged = blob->size > 0,
        .to = 1,
        .deadline = clock_ms() + CLIENT_MAX_WAIT,
    };

    d->missing = add_sizes(d->missing, blob->size);
    d->trace.asked = true;
    session = target_session(d->cache, &d->target);

    AUTO(upstream_close)
    struct upstream_stream *stream = upstream_session_request(&session, request, NULL, 0, err);
    return stream;
}

static bool check_layers(struct diagnosis *d)
{
    int64_t deadline = clock_ms() + LAYERS_MAX_WAIT;
    size_t untried = 0;
    struct error err;

    for (size_t i = 0; i < d->image.child_count; i++) {
        const struct descriptor *blob = &d->image.children[i];

        if (blob->foreign)
            continue;
        d->size = add_sizes(d->size, blob->size);
        if (clock_ms() >= deadline)
            untried++;
        else if (!try_blob(d, blob, &err))
            return d->target.upstream
                       ? explain_blob_failure(d->target.upstream, &err, d->findings)
                       : step_failed(d->findings, "layers", "push the image again", "%s is missing",
                                     digest_text(&blob->digest).text);
    }
    if (untried)
        return step_warned(d->findings, "layers", "run stowage warm to fetch them all",
                           "the upstream is slow, so the last %zu were not tried", untried);
    if (d->missing)
        return step_passed(d->findings, "layers", "the upstream sends them");
    return step_passed(d->findings, "layers", "all %s are stored", human_size(d->size).text);
}

/* Makes the calls that a client's requests would, so that the verdict is a real pull's. */
static void pull(struct diagnosis *d)
{
    struct digest digest;

    if (load(d, d->reference, &digest) &&
        step_passed(d->findings, "manifest", "%s", digest_text(&digest).text) && check_platform(d))
        check_layers(d);
}

/* An image that does not fit can still be pulled, but every pull then goes to the upstream. */
static bool check_room(const struct diagnosis *d, json_t *findings)
{
    struct store_usage usage = store_usage(cache_store(d->cache));
    uint64_t kept = usage.used - MIN(usage.evictable, usage.used);
    uint64_t room = usage.limit - MIN(kept, usage.limit);

    if (!d->missing || (d->missing <= room && d->size <= usage.limit))
        return step_passed(findings, "disk", "%s to fetch, and room for %s",
                           human_size(d->missing).text, human_size(room).text);
    return step_failed(findings, "disk",
                       "raise `max_size` and the volume under it, or free pushed and pinned images "
                       "with stowage rm and stowage unpin",
                       "the image needs %s more, but there is room for %s of the %s allowed, so "
                       "it cannot be cached and every pull goes to the upstream",
                       human_size(d->missing).text, human_size(room).text,
                       human_size(usage.limit).text);
}

/* Whether a request to the upstream failed, even if the cache hid that. A 404 is no failure. */
static bool upstream_failed(const struct diagnosis *d)
{
    return d->trace.failure.kind && d->trace.failure.kind != ERR_NOT_FOUND && !d->needs_pods_login;
}

/* Whether the pull failed at a step that depends on the upstream. */
static bool pull_failed_at_upstream(const struct diagnosis *d)
{
    const json_t *last = json_array_get(d->findings, json_array_size(d->findings) - 1);

    return findings_failed(d->findings) && !text_equal(json_member(last, "step"), "platform");
}

/* The probes explain the result of the pull, and never change it. Returns whether the steps of the
 * pull should be reported too. */
static bool explain_upstream(const struct diagnosis *d, json_t *findings)
{
    struct upstream *upstream = d->target.upstream;

    if (probe_route(upstream, findings) &&
        (d->needs_pods_login ||
         (upstream_failed(d) ? explain_manifest_failure(upstream, &d->trace.failure, findings)
                             : explain_access(upstream, d->trace.asked, findings))))
        return true;
    if (pull_failed_at_upstream(d))
        return false;

    findings_downgrade(findings);
    if (findings_failed(d->findings) || d->needs_pods_login || d->missing ||
        (d->trace.asked && !upstream_failed(d)))
        return true;
    step_passed(findings, "cache",
                "the image is served from the cache, all %s of it, while the upstream is unusable",
                human_size(d->size).text);
    return false;
}

/* Returns whether the check goes on. A pull from an upstream works without the bucket. */
static bool check_bucket(struct cache *cache, const struct target *target, json_t *findings)
{
    AUTO(config_drop) struct config *config = cache_config(cache);
    struct error err;

    if (!cache_bucket(cache) || config->disabled_rights & RIGHT_PUSH)
        return true;
    if (bucket_check(cache_bucket(cache), &err))
        return step_passed(findings, "bucket",
                           "it takes writes and deletions, and shows them at once");
    step_error(findings, "bucket", &err, "check the store, and the settings under s3");
    if (target->upstream)
        findings_downgrade(findings);
    return target->upstream;
}

bool cache_diagnose_disk(struct cache *cache, json_t *findings)
{
    struct error err;

    if (store_probe(cache_store(cache), &err))
        return true;
    finding_add(findings, VERDICT_FAILED, "disk",
                "repair or remount the volume under `data_dir`, or move it to a local disk", "%s",
                error_message(&err).text);
    return false;
}

void cache_diagnose(struct cache *cache, const struct target *target,
                    const struct reference *reference, const struct platform *platform,
                    json_t *findings)
{
    AUTO(diagnosis_drop) struct diagnosis d = { cache, *target, reference, platform, json_array() };

    if (!check_bucket(cache, target, findings))
        return;

    /* In an outage, a pod's own login may still pull what is cached. */
    d.target.may_log_in = repository_exists(cache_store(cache), &target->repo);
    d.target.trace = &d.trace;
    pull(&d);
    if (target->upstream && !explain_upstream(&d, findings))
        return;
    json_array_extend(findings, d.findings);
    if (!findings_failed(findings) && !d.needs_pods_login)
        check_room(&d, findings);
}
