/* Loads the graph of a repository in the bucket. That takes three listings, and a request for each
 * manifest that the data folder has no copy of. */
#include <stdlib.h>
#include <string.h>

#include "registry/bucket/marks.h"
#include "registry/bucket/parallel.h"
#include "registry/images/adoption.h"
#include "registry/images/catalog.h"
#include "registry/pull/pushed.h"

#define LONGEST_HOLD (15 * MINUTE)

struct found_relation {
    enum relation kind;
    struct digest from, to;
};

struct loader {
    struct cache *cache;
    struct repo_graph *graph;
    struct tag_entry *tags;
    struct manifest_entry *manifests;
    size_t tag_count, manifest_count;
    struct buf former, marks;

    pthread_mutex_t lock;     /* guards the rest, and the graph, while manifests are read */
    struct content *contents; /* of each manifest; the size is 0 until it has been read */
    struct buf relations;
    struct buf unread; /* indexes into `manifests` */
};

static void loader_drop(struct loader *loader)
{
    free(loader->tags);
    free(loader->manifests);
    free(loader->contents);
    buf_drop(&loader->former);
    buf_drop(&loader->marks);
    buf_drop(&loader->relations);
    buf_drop(&loader->unread);
}

static int compare_digests(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct digest));
}

static struct content *find_manifest(const struct loader *loader, const struct digest *digest)
{
    return bsearch(digest, loader->contents, loader->manifest_count, sizeof *loader->contents,
                   compare_digests);
}

static void on_content(void *loader, const struct content *copy)
{
    struct content *content = copy->is_manifest ? find_manifest(loader, &copy->digest) : NULL;

    if (content) {
        content->size = copy->size;
        content->is_index = copy->is_index;
    }
}

static void on_relation(void *arg, enum relation kind, const struct digest *from,
                        const struct digest *to, uint64_t size)
{
    struct loader *loader = arg;

    if (!find_manifest(loader, kind == RELATION_PART ? from : to))
        return;
    buf_add(&loader->relations, &(struct found_relation){ kind, *from, *to },
            sizeof(struct found_relation));
    if (size != SIZE_UNKNOWN)
        graph_add_content(loader->graph,
                          &(struct content){ *to, .kept = true, .holders = 1, .size = size });
}

static void note_damage(struct loader *loader, const struct digest *digest)
{
    LOCKED(&loader->lock);
    for (size_t i = 0; i < loader->tag_count; i++)
        loader->graph->has_damaged_tag |= digest_equal(&loader->tags[i].digest, digest);
}

/* One that is damaged, or of a kind that cannot be parsed, names nothing. */
static bool read_manifest(void *arg, size_t index, struct error *err)
{
    struct loader *loader = arg;
    struct content *content = &loader->contents[((const size_t *)loader->unread.data)[index]];
    AUTO(document_drop) struct document document = { 0 };
    AUTO(manifest_drop) struct manifest manifest = { 0 };

    if (!pushed_peek(loader->cache, &loader->graph->repo, &content->digest, &document, err)) {
        note_damage(loader, &content->digest);
        return err->kind != ERR_UNAVAILABLE;
    }
    if (!manifest_parse(document.body.data, document.body.length, &manifest, err))
        return err->kind != ERR_UNAVAILABLE;

    LOCKED(&loader->lock);
    content->size = document.body.length;
    content->is_index = manifest.is_index;
    if (manifest.subject.algorithm)
        on_relation(loader, RELATION_ATTACHED, &manifest.subject, &content->digest, SIZE_UNKNOWN);
    for (const struct descriptor *part = manifest.children;
         part < manifest.children + manifest.child_count; part++)
        on_relation(loader, RELATION_PART, &content->digest, &part->digest,
                    part->is_manifest || part->foreign ? SIZE_UNKNOWN : part->size);
    return true;
}

static bool read_manifests(struct loader *loader, struct error *err)
{
    struct repo copies = bucket_copy_repo(&loader->graph->repo);
    struct scanner scanner = { on_content, on_relation, .arg = loader };

    loader->contents = xresize(NULL, loader->manifest_count, sizeof *loader->contents);
    for (size_t i = 0; i < loader->manifest_count; i++) {
        const struct manifest_entry *entry = &loader->manifests[i];

        loader->contents[i] =
            (struct content){ entry->digest, .is_manifest = true,       .kept = true,
                              .holders = 1,  .last_use = entry->pushed, .pushed = entry->pushed };
    }
    if (!store_scan(cache_store(loader->cache), &copies, &scanner, &(int64_t){ 0 }, err))
        return false;
    for (size_t i = 0; i < loader->manifest_count; i++)
        if (loader->contents[i].size == 0)
            buf_add(&loader->unread, &i, sizeof i);
    return run_parallel(loader->unread.length / sizeof(size_t), read_manifest, loader, err);
}

static void apply_mark(struct repo_graph *graph, const struct mark *mark, int64_t hold)
{
    struct graph_node *node = mark->digest.algorithm ? graph_find(graph, &mark->digest) : NULL;
    uint64_t pulls = 0;

    if (mark->kind == MARK_ADOPTING || mark->kind == MARK_ADOPTED) {
        graph->adopted = MAX(graph->adopted,
                             mark->written + (mark->kind == MARK_ADOPTING ? ADOPTION_TIMEOUT : 0));
    } else if (!node) {
        if (mark->kind != MARK_PINNED && graph->now - mark->written > hold)
            buf_add(&graph->stale_marks, mark, sizeof *mark);
    } else if (mark->kind == MARK_PULLED) {
        text_to_number(mark->label, &pulls);
        node->content.pulls = MAX(node->content.pulls, pulls);
        node->content.last_use = MAX(node->content.last_use, mark->written);
    } else if (mark->kind == MARK_HELD) {
        node->checked = mark->written;
    } else if (mark->kind == MARK_UNTAGGED) {
        node->content.untagged = MAX(node->content.untagged, mark->written);
    } else if (mark->kind == MARK_EXPIRED) {
        node->content.garbage = mark->written > node->content.pushed;
    } else {
        graph_add_pin(graph, *mark->label ? mark->label : digest_text(&mark->digest).text,
                      &mark->digest);
    }
}

/* When something last named a manifest, and when something was last attached to it. */
struct mentions {
    int64_t named, attached;
};

/* A manifest that was pushed or checked just now may be one platform of an index that is still to
 * come. That is over once a tag or an index has named it, or once a tagged one has been signed. */
static void find_pushes_under_way(struct repo_graph *graph, int64_t hold)
{
    AUTO(drop_mem) struct mentions *last = xalloc((graph->node_count + 1) * sizeof *last);

    for (const struct graph_edge *edge = graph->edges; edge < graph->edges + graph->edge_count;
         edge++) {
        struct mentions *from = &last[edge->from], *to = &last[edge->to];

        if (edge->kind == RELATION_PART)
            to->named = MAX(to->named, graph->nodes[edge->from].content.pushed);
        else if (graph->nodes[edge->from].tags)
            from->attached = MAX(from->attached, graph->nodes[edge->to].content.pushed);
    }
    for (const struct graph_tag *tag = graph->tags; tag < graph->tags + graph->tag_count; tag++)
        last[tag->node].named = MAX(last[tag->node].named, tag->written);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        struct content *content = &graph->nodes[i].content;
        int64_t checked = graph->nodes[i].checked;

        content->held = (content->pushed > MAX(last[i].named, content->untagged) &&
                         graph->now - content->pushed < hold) ||
                        (checked >= last[i].attached && graph->now - checked < hold);
    }
}

static void build(const struct loader *loader)
{
    const struct found_relation *relations = (const struct found_relation *)loader->relations.data;
    const struct manifest_entry *former = (const struct manifest_entry *)loader->former.data;
    int64_t hold = MIN(cache_limits(loader->cache).upload_timeout, LONGEST_HOLD);
    struct repo_graph *graph = loader->graph;

    for (size_t i = 0; i < loader->former.length / sizeof *former; i++) {
        struct content *content = find_manifest(loader, &former[i].digest);

        if (content)
            content->untagged = MAX(content->untagged, former[i].pushed);
    }
    for (size_t i = 0; i < loader->manifest_count; i++)
        graph_add_content(graph, &loader->contents[i]);
    for (size_t i = 0; i < loader->relations.length / sizeof *relations; i++)
        graph_add_relation(graph, relations[i].kind, &relations[i].from, &relations[i].to);
    for (const struct tag_entry *tag = loader->tags; tag < loader->tags + loader->tag_count; tag++)
        graph_add_tag(graph, tag->name, &tag->digest, tag->pushed);
    for (size_t i = 0; mark_at(&loader->marks, i); i++)
        apply_mark(graph, mark_at(&loader->marks, i), hold);
    find_pushes_under_way(graph, hold);
}

/* A push writes its manifest before its tag, so in this order no tag lacks its manifest. */
bool bucket_graph_load(struct cache *cache, struct repo_graph *graph, struct error *err)
{
    AUTO(loader_drop) struct loader loader = { cache, graph };
    struct bucket *bucket = cache_bucket(cache);
    const struct repo *repo = &graph->repo;

    if (!bucket_tag_history(bucket, repo, &loader.tags, &loader.tag_count, &loader.former, err) ||
        !bucket_manifests(bucket, repo, &loader.manifests, &loader.manifest_count, err) ||
        !marks_list(bucket, repo, NULL, &loader.marks, err) || !read_manifests(&loader, err))
        return false;
    build(&loader);
    return true;
}
