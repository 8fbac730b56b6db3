#include "registry/cache/warming.h"

#include "common/encoding.h"
#include "registry/cache/survey.h"
#include "registry/cache/variant.h"

#define LANES 4         /* blobs at once; a large one takes several connections by itself */
#define MAX_PARTS 16384 /* manifests and blobs of one image */
#define GLANCE 20       /* the longest that a finished lane goes unnoticed */

struct part {
    struct digest digest;
    uint64_t size;
    unsigned depth;
};

struct queue {
    struct part *parts;
    size_t count, taken;
};

struct lane {
    struct reader *reader;
    uint64_t size, counted;
};

struct warming {
    struct cache *cache;
    struct warming_order order;
    struct target target;
    struct warming_status status;

    struct table queued; /* a set of digests */
    struct queue manifests, blobs;
    struct strings offered; /* platforms */
    bool matched[PLATFORM_MAX_COUNT];
    struct lane lanes[LANES];
    size_t turn;
};

struct warming *warming_start(struct cache *cache, const struct warming_order *order,
                              struct error *err)
{
    AUTO(warming_drop) struct warming *warming = xalloc(sizeof *warming);

    warming->cache = cache;
    warming->order = *order;
    if (!order->platform_count)
        warming->order.platforms[warming->order.platform_count++] = platform_native();
    if (!cache_target(cache, &order->repo, &warming->target, err))
        return NULL;
    warming->target.requester = order->requester;
    return TAKE(warming);
}

void warming_drop(struct warming **pointer)
{
    AUTO(drop_mem) struct warming *warming = TAKE(*pointer);

    if (!warming)
        return;
    for (size_t i = 0; i < LANES; i++)
        reader_close(&warming->lanes[i].reader);
    drop_mem(&warming->manifests.parts);
    drop_mem(&warming->blobs.parts);
    table_clear(&warming->queued, NULL);
    strings_drop(&warming->offered);
    strings_drop(&warming->status.platforms);
    target_drop(&warming->target);
}

const struct warming_status *warming_status(const struct warming *warming)
{
    return &warming->status;
}

static void add_platform(struct strings *list, const struct platform *platform)
{
    if (list->count < PLATFORM_MAX_COUNT && !strings_contain(list, platform->text))
        strings_add(list, platform->text);
}

static bool wants_entry(struct warming *warming, const struct descriptor *entry)
{
    const struct warming_order *order = &warming->order;
    const char *attested =
        json_member(json_object_get(entry->json, "annotations"), "vnd.docker.reference.digest");
    struct platform platform = platform_of(entry);
    bool wanted = false;

    /* dockerd pulls an image's attestations with it. */
    if (!*platform.text || (attested && table_get(&warming->queued, attested)))
        return true;
    for (size_t i = 0; i < order->platform_count; i++)
        if (platform_matches(&order->platforms[i], &platform))
            wanted = warming->matched[i] = true;
    if (platform_is_unknown(&platform))
        return wanted;
    add_platform(&warming->offered, &platform);
    if (wanted)
        add_platform(&warming->status.platforms, &platform);
    return wanted;
}

static bool enqueue_children(struct warming *warming, const struct manifest *manifest,
                             unsigned depth, struct error *err)
{
    struct queue *queue = manifest->is_index ? &warming->manifests : &warming->blobs;

    if (manifest->is_index && depth >= MANIFEST_MAX_NESTING)
        return fail(err, ERR_TOO_LARGE, "indexes nest deeper than the limit of %d",
                    MANIFEST_MAX_NESTING);
    queue->parts = xresize(queue->parts, queue->count + manifest->child_count, sizeof(struct part));
    for (size_t i = 0; i < manifest->child_count; i++) {
        const struct descriptor *child = &manifest->children[i];

        if ((manifest->is_index ? wants_entry(warming, child) : !child->foreign) &&
            !table_put(&warming->queued, digest_text(&child->digest).text, warming))
            queue->parts[queue->count++] = (struct part){ child->digest, child->size, depth + 1 };
    }
    return warming->queued.count <= MAX_PARTS ||
           fail(err, ERR_TOO_LARGE, "the image has more than the limit of %d parts", MAX_PARTS);
}

/* Once every manifest is read. */
static bool settle_plan(struct warming *warming, struct error *err)
{
    AUTO(buf_drop) struct buf offered = { 0 };
    uint64_t *size = &warming->status.size;

    for (size_t i = 0; i < warming->offered.count; i++)
        buf_printf(&offered, "%s%s", i ? ", " : "", warming->offered.items[i]);
    for (size_t i = 0; i < warming->order.platform_count && offered.length; i++)
        if (!warming->matched[i])
            return fail(err, ERR_NOT_FOUND, "it has no %s; choose with --platform among %s",
                        warming->order.platforms[i].text, offered.data);
    for (size_t i = 0; i < warming->blobs.count; i++)
        *size += MIN(warming->blobs.parts[i].size, INT64_MAX - *size);
    return true;
}

static bool read_manifest(struct warming *warming, const struct reference *reference,
                          unsigned depth, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    enum outcome outcome;

    if (!cache_admit(warming->cache, &warming->target, UPSTREAM_MANIFEST,
                     reference_text(reference).text, err) ||
        !cache_manifest(warming->cache, &warming->target, reference, &document, &outcome, err) ||
        !manifest_parse(document.body.data, document.body.length, &manifest, err))
        return false;
    if (depth == 0) {
        warming->status.digest = document.digest;
        warming->status.stale = outcome == OUTCOME_STALE;
    }
    return enqueue_children(warming, &manifest, depth, err) &&
           (warming->manifests.taken < warming->manifests.count || settle_plan(warming, err));
}

/* Starts the next blob if the lane is free, and waits up to `patience` for the one that it has. */
static bool tend(struct warming *warming, struct lane *lane, int64_t patience, struct error *err)
{
    struct queue *blobs = &warming->blobs;
    uint64_t arrived;

    if (!lane->reader && blobs->taken < blobs->count) {
        const struct part *blob = &blobs->parts[blobs->taken++];

        *lane = (struct lane){ reader_open(warming->cache, &warming->target, &blob->digest, err),
                               blob->size };
        return lane->reader;
    }
    if (!lane->reader)
        return true;

    enum progress progress = reader_await(lane->reader, patience, &arrived, err);

    /* A download that starts over must not make the sum fall. */
    arrived = progress == PROGRESS_STORED ? lane->size : MIN(arrived, lane->size);
    arrived = MAX(arrived, lane->counted);
    warming->status.stored += arrived - lane->counted;
    if (reader_outcome(lane->reader) == OUTCOME_MISS)
        warming->status.fetched += arrived - lane->counted;
    lane->counted = arrived;
    if (progress != PROGRESS_RUNNING)
        reader_close(&lane->reader);
    return progress != PROGRESS_FAILED;
}

static size_t busy_lanes(const struct warming *warming)
{
    size_t count = 0;

    for (size_t i = 0; i < LANES; i++)
        count += warming->lanes[i].reader != NULL;
    return count;
}

static bool step(struct warming *warming, struct error *err)
{
    if (!warming->status.digest.algorithm)
        return read_manifest(warming, &warming->order.reference, 0, err);
    if (warming->manifests.taken < warming->manifests.count) {
        struct part next = warming->manifests.parts[warming->manifests.taken++];

        return read_manifest(warming, &(struct reference){ .digest = next.digest }, next.depth,
                             err);
    }
    /* One lane per step, since starting a blob waits for the upstream. */
    return tend(warming, &warming->lanes[warming->turn++ % LANES], GLANCE / LANES, err);
}

static bool has_work(const struct warming *warming)
{
    return !warming->status.digest.algorithm ||
           warming->manifests.taken < warming->manifests.count ||
           warming->blobs.taken < warming->blobs.count || busy_lanes(warming);
}

static bool all_stored(const struct warming *warming, const struct queue *queue)
{
    struct blob_info info;

    for (size_t i = 0; i < queue->count; i++)
        if (!inventory_has(cache_store(warming->cache), &warming->order.repo,
                           &queue->parts[i].digest, &info))
            return false;
    return true;
}

/* All that is stored, so that pinning another platform does not let go of the first. */
static bool pin(struct warming *warming, struct error *err)
{
    const struct warming_order *order = &warming->order;
    AUTO(survey_drop) struct survey survey = { cache_store(warming->cache), &order->repo };
    size_t count;

    survey_add(&survey, &warming->status.digest);

    const struct digest *held = survey_held(&survey, &count);
    if (!count)
        return fail(err, ERR_NO_SPACE, "it was evicted before it could be pinned; raise max_size");
    return repository_pin(survey.store, &order->repo, reference_text(&order->reference).text, held,
                          count, err);
}

static bool finish(struct warming *warming, struct error *err)
{
    struct queue top = { &(struct part){ warming->status.digest }, 1 };

    /* The last layers may have evicted the first. */
    if (!all_stored(warming, &top) || !all_stored(warming, &warming->manifests) ||
        !all_stored(warming, &warming->blobs))
        return fail(err, ERR_NO_SPACE,
                    "its %s do not fit in the cache at once; raise max_size, or unpin or "
                    "remove other images",
                    human_size(warming->status.size).text);
    if (warming->order.pin && warming->target.upstream && !pin(warming, err))
        return false;
    variant_request(warming->cache, &warming->target, &warming->status.digest);
    return true;
}

enum progress warming_advance(struct warming *warming, int64_t duration, struct error *err)
{
    for (int64_t deadline = clock_ms() + duration; has_work(warming);) {
        if (clock_ms() >= deadline)
            return PROGRESS_RUNNING;
        if (!step(warming, err))
            return PROGRESS_FAILED;
    }
    return finish(warming, err) ? PROGRESS_STORED : PROGRESS_FAILED;
}
