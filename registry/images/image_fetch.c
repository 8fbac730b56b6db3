#include "registry/images/image_fetch.h"

#include "common/encoding.h"
#include "common/oci/image_walk.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"
#include "storage/inventory.h"

#define TRANSFERS 4     /* blobs at once; a large one takes several connections by itself */
#define TRANSFER_WAIT 5 /* milliseconds for one transfer, before the next has its turn */

struct blob_transfer {
    struct blob_reader *reader;
    uint64_t size, counted;
};

struct image_fetch {
    struct cache *cache;
    struct target *target;
    struct image_fetch_request request;
    struct image_fetch_status status;

    struct image_walk walk;
    bool is_planned; /* every manifest has been read */
    uint64_t *sizes; /* of status.blobs */
    size_t blob_count, started;
    struct strings offered; /* platforms */
    bool matched[PLATFORM_MAX_COUNT];
    struct blob_transfer transfers[TRANSFERS];
    size_t turn;
};

struct image_fetch *image_fetch_start(struct cache *cache, struct target *target,
                                      const struct image_fetch_request *request)
{
    struct image_fetch *fetch = xalloc(sizeof *fetch);

    *fetch = (struct image_fetch){ cache, target, *request };
    fetch->walk = image_walk_from(&request->reference.digest);
    return fetch;
}

void image_fetch_drop(struct image_fetch **pointer)
{
    AUTO(drop_mem) struct image_fetch *fetch = TAKE(*pointer);

    if (!fetch)
        return;
    for (size_t i = 0; i < TRANSFERS; i++)
        blob_reader_close(&fetch->transfers[i].reader);
    buf_drop(&fetch->status.manifests);
    buf_drop(&fetch->status.blobs);
    drop_mem(&fetch->sizes);
    image_walk_drop(&fetch->walk);
    strings_drop(&fetch->offered);
    strings_drop(&fetch->status.platforms);
}

const struct image_fetch_status *image_fetch_status(const struct image_fetch *fetch)
{
    return &fetch->status;
}

static void add_platform(struct strings *list, const struct platform *platform)
{
    if (list->count < PLATFORM_MAX_COUNT && !strings_contain(list, platform->text))
        strings_add(list, platform->text);
}

static bool wants_entry(struct image_fetch *fetch, const struct descriptor *entry)
{
    const struct image_fetch_request *request = &fetch->request;
    const char *attested =
        json_member(json_object_get(entry->json, "annotations"), "vnd.docker.reference.digest");
    struct platform platform = platform_of(entry);
    bool wanted = false;

    /* dockerd pulls an image's attestations with it. */
    if (!*platform.text || (attested && table_get(&fetch->walk.visited, attested)))
        return true;
    for (size_t i = 0; i < request->platform_count; i++)
        if (platform_matches(&request->platforms[i], &platform))
            wanted = fetch->matched[i] = true;
    if (platform_is_unknown(&platform))
        return wanted;
    add_platform(&fetch->offered, &platform);
    if (wanted)
        add_platform(&fetch->status.platforms, &platform);
    return wanted;
}

static void add_blob(struct image_fetch *fetch, const struct descriptor *blob)
{
    buf_add(&fetch->status.blobs, &blob->digest, sizeof blob->digest);
    fetch->sizes = xresize(fetch->sizes, fetch->blob_count + 1, sizeof *fetch->sizes);
    fetch->sizes[fetch->blob_count++] = blob->size;
}

static bool check_platforms(const struct image_fetch *fetch, struct error *err)
{
    AUTO(buf_drop) struct buf offered = { 0 };

    for (size_t i = 0; i < fetch->offered.count; i++)
        buf_printf(&offered, "%s%s", i ? ", " : "", fetch->offered.items[i]);
    for (size_t i = 0; i < fetch->request.platform_count && offered.length; i++)
        if (!fetch->matched[i])
            return fail(err, ERR_NOT_FOUND, "it has no %s" FIX "choose with --platform among %s",
                        fetch->request.platforms[i].text, offered.data);
    return true;
}

/* Runs once every manifest is read. An image that cannot fit would evict others for nothing. */
static bool check_plan(struct image_fetch *fetch, struct error *err)
{
    uint64_t *size = &fetch->status.size;

    if (fetch->request.needs_every_platform && !check_platforms(fetch, err))
        return false;
    for (size_t i = 0; i < fetch->blob_count; i++)
        *size += MIN(fetch->sizes[i], INT64_MAX - *size);
    return *size <= fetch->request.room || image_fetch_check_stored(fetch, err);
}

static bool read_manifest(struct image_fetch *fetch, struct error *err)
{
    struct image_walk *walk = &fetch->walk;
    struct reference reference =
        walk->depth ? (struct reference){ .digest = walk->part.digest } : fetch->request.reference;
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;

    if (!passthrough_authorize(fetch->cache, fetch->target, UPSTREAM_MANIFEST,
                               reference_text(&reference).text, err) ||
        !cache_manifest(fetch->cache, fetch->target, &reference, &document, &outcome, err))
        return false;
    if (walk->depth == 0) {
        fetch->status.digest = walk->part.digest = document.digest;
        fetch->status.stale = outcome == OUTCOME_STALE;
    }
    buf_add(&fetch->status.manifests, &walk->part.digest, sizeof walk->part.digest);
    return image_walk_enter(walk, document.body.data, document.body.length, err);
}

/* Lists blobs up to the next manifest, and reads that. */
static bool plan_step(struct image_fetch *fetch, struct error *err)
{
    struct image_walk *walk = &fetch->walk;

    while (image_walk_next(walk)) {
        if (walk->visited.count > IMAGE_MAX_PARTS)
            return fail(err, ERR_TOO_LARGE, "the image has more than the limit of %d parts",
                        IMAGE_MAX_PARTS);
        if (walk->step == WALK_BLOB && !walk->part.foreign)
            add_blob(fetch, &walk->part);
        if (walk->step == WALK_MANIFEST && wants_entry(fetch, &walk->part) && !walk->repeated)
            return read_manifest(fetch, err);
    }
    fetch->is_planned = true;
    return check_plan(fetch, err);
}

/* A stored blob is opened, which delays its eviction, but is not counted as a client's hit. */
static bool start_blob(struct image_fetch *fetch, struct blob_transfer *transfer, struct error *err)
{
    const struct digest *digest = digest_at(&fetch->status.blobs, fetch->started);
    uint64_t size = fetch->sizes[fetch->started++];
    struct repo repo = cache_stored_repo(fetch->cache, &fetch->target->repo);
    AUTO(blob_close) struct blob blob = { 0 };

    if (blob_open(cache_store(fetch->cache), &repo, digest, &blob, err)) {
        fetch->status.stored += size;
        return true;
    }
    *transfer =
        (struct blob_transfer){ blob_reader_open(fetch->cache, fetch->target, digest, err), size };
    return transfer->reader;
}

static bool await_blob(struct image_fetch *fetch, struct blob_transfer *transfer, struct error *err)
{
    uint64_t arrived;
    enum progress progress = blob_reader_await(transfer->reader, TRANSFER_WAIT, &arrived, err);

    /* Progress must not go backwards when a download restarts. */
    arrived = progress == PROGRESS_STORED ? transfer->size : MIN(arrived, transfer->size);
    arrived = MAX(arrived, transfer->counted);
    fetch->status.stored += arrived - transfer->counted;
    if (blob_reader_outcome(transfer->reader) == OUTCOME_MISS)
        fetch->status.fetched += arrived - transfer->counted;
    transfer->counted = arrived;
    if (progress != PROGRESS_RUNNING)
        blob_reader_close(&transfer->reader);
    return progress != PROGRESS_FAILED;
}

static bool step(struct image_fetch *fetch, struct error *err)
{
    if (!fetch->is_planned)
        return plan_step(fetch, err);

    /* One transfer per step, since starting a blob waits for the upstream. */
    struct blob_transfer *transfer = &fetch->transfers[fetch->turn++ % TRANSFERS];
    if (transfer->reader)
        return await_blob(fetch, transfer, err);
    return fetch->started == fetch->blob_count || start_blob(fetch, transfer, err);
}

static bool has_work(const struct image_fetch *fetch)
{
    for (size_t i = 0; i < TRANSFERS; i++)
        if (fetch->transfers[i].reader)
            return true;
    return !fetch->is_planned || fetch->started < fetch->blob_count;
}

enum progress image_fetch_step(struct image_fetch *fetch, struct error *err)
{
    if (!step(fetch, err))
        return PROGRESS_FAILED;
    if (has_work(fetch))
        return PROGRESS_RUNNING;
    return image_fetch_check_stored(fetch, err) ? PROGRESS_STORED : PROGRESS_FAILED;
}

static bool all_stored(const struct image_fetch *fetch, const struct buf *digests)
{
    struct repo repo = cache_stored_repo(fetch->cache, &fetch->target->repo);
    struct blob_info info;

    for (size_t i = 0; digest_at(digests, i); i++)
        if (!inventory_has(cache_store(fetch->cache), &repo, digest_at(digests, i), &info))
            return false;
    return true;
}

bool image_fetch_check_stored(const struct image_fetch *fetch, struct error *err)
{
    /* A pushed image stays on the member that has it, which may be another. */
    if (repo_is_local(&fetch->target->repo) && cache_pushed_peers(fetch->cache))
        return true;
    if (all_stored(fetch, &fetch->status.manifests) && all_stored(fetch, &fetch->status.blobs))
        return true;
    return fail(err, ERR_NO_SPACE,
                "its %s do not fit in the cache at once" FIX
                "raise max_size, or unpin or remove other images",
                human_size(fetch->status.size).text);
}
