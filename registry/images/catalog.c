#include "registry/images/catalog.h"

#include <stdlib.h>
#include <string.h>

#include "registry/pull/pushed.h"

static const struct {
    unsigned limit;
    const char *refusal;
} turn_kinds[TURN_COUNT] = {
    [TURN_READING] = { 2, "too many lists of images are being made" },
    [TURN_PRUNING] = { 1, "the retention rules are being run already" },
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t ended;
    unsigned taken[TURN_COUNT];
} turns;

bool catalog_await_turn(struct catalog *catalog, enum turn turn, struct error *err)
{
    int64_t deadline = clock_ms() + CLIENT_MAX_WAIT;

    LOCKED(&turns.lock);
    while (turns.taken[turn] == turn_kinds[turn].limit)
        if (!cond_wait_for_client(&turns.ended, &turns.lock, deadline))
            return fail(err, ERR_BUSY, "%s" FIX "try again", turn_kinds[turn].refusal);
    turns.taken[turn]++;
    catalog->turn = turn;
    return true;
}

static struct repo_graph *loaded_at(const struct catalog *catalog, size_t i)
{
    return i < catalog->loaded.length / sizeof(struct repo_graph)
               ? (struct repo_graph *)catalog->loaded.data + i
               : NULL;
}

void catalog_drop(struct catalog *catalog)
{
    repo_graph_drop(&catalog->graph);
    for (size_t i = 0; loaded_at(catalog, i); i++)
        repo_graph_drop(loaded_at(catalog, i));
    buf_drop(&catalog->loaded);
    strings_drop(&catalog->names);
    if (!catalog->turn)
        return;

    LOCKED(&turns.lock);
    turns.taken[catalog->turn]--;
    catalog->turn = 0;
    pthread_cond_broadcast(&turns.ended);
}

struct repo repo_from_path(const char *path)
{
    size_t length = strcspn(path, "/");
    struct repo repo = { 0 };

    text_copy(repo.host, MIN(length + 1, sizeof repo.host), path);
    TEXT_COPY(repo.name, path + length + (path[length] == '/'));
    return repo;
}

/* Loading from the store. */

static void on_content(void *graph, const struct content *content)
{
    graph_add_content(graph, content);
}

static void on_relation(void *graph, enum relation kind, const struct digest *from,
                        const struct digest *to, UNUSED uint64_t size)
{
    graph_add_relation(graph, kind, from, to);
}

static void on_tag(void *graph, const char *name, const struct digest *digest, int64_t written)
{
    graph_add_tag(graph, name, digest, written);
}

static void on_pin(void *graph, const char *name, const struct digest *manifest)
{
    graph_add_pin(graph, name, manifest);
}

static bool load(const struct catalog *catalog, struct repo repo, struct repo_graph *graph,
                 struct error *err)
{
    struct scanner scanner = { on_content, on_relation, on_tag, on_pin, graph };

    repo_graph_drop(graph);
    graph->repo = repo;
    graph->in_bucket = repo_is_local(&repo) && cache_bucket(catalog->cache);
    graph->now = clock_wall_ms() + (graph->in_bucket ? catalog->bucket_times.offset : 0);
    graph->adopted = catalog->bucket_times.adopted;
    if (cache_stopping(catalog->cache)->raised)
        return fail(err, ERR_UNAVAILABLE, "the server is stopping");
    if (graph->in_bucket
            ? !bucket_graph_load(catalog->cache, graph, err)
            : !store_scan(cache_store(catalog->cache), &repo, &scanner, &graph->adopted, err))
        return false;
    graph_finish(graph);
    return true;
}

/* Holders in the bucket. */

static int compare_digests(const void *a, const void *b)
{
    return memcmp(&(*(struct content *const *)a)->digest, &(*(struct content *const *)b)->digest,
                  sizeof(struct digest));
}

static void count_holders(const struct catalog *catalog)
{
    size_t count = 0;

    for (size_t i = 0; loaded_at(catalog, i); i++)
        count += loaded_at(catalog, i)->node_count;

    AUTO(drop_mem) struct content **all = xresize(NULL, count, sizeof(struct content *));
    count = 0;
    for (size_t i = 0; loaded_at(catalog, i); i++)
        for (uint32_t j = 0; j < loaded_at(catalog, i)->node_count; j++)
            all[count++] = &loaded_at(catalog, i)->nodes[j].content;
    qsort(all, count, sizeof(struct content *), compare_digests);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && digest_equal(&all[first]->digest, &all[end]->digest))
            end++;
        for (size_t i = first; i < end; i++)
            all[i]->holders = (uint32_t)(end - first);
    }
}

static bool load_all(struct catalog *catalog, const struct strings *names, struct error *err)
{
    for (size_t i = 0; i < names->count; i++) {
        struct repo repo = { 0 };

        TEXT_COPY(repo.name, names->items[i]);
        buf_add(&catalog->loaded, &(struct repo_graph){ 0 }, sizeof(struct repo_graph));
        if (!load(catalog, repo, loaded_at(catalog, i), err))
            return false;
    }
    count_holders(catalog);
    return true;
}

/* Choosing repositories. */

static bool has_names(const struct repo_filter *filter)
{
    return filter->names && filter->names->count > 0;
}

static bool is_wanted(const struct repo_filter *filter, const struct repo *repo)
{
    /* No upstream's host starts with an underscore, so those are copies of pushed content. */
    return *repo->host != '_' &&
           (!has_names(filter) || strings_contain(filter->names, repo_text(repo).text)) &&
           (!filter->accepts || filter->accepts(repo, filter->arg));
}

/* The names in the bucket that repo_text gives as `text`. */
static void add_stored_names(const char *text, struct strings *names)
{
    struct repo upstream, imported;
    struct error ignored;

    if (name_check(text, &ignored))
        strings_add(names, text);
    if (image_parse(text, &upstream, &(struct reference){ 0 }, &ignored) &&
        text_equal(repo_text(&upstream).text, text) &&
        repo_imported(&upstream, &imported, &ignored))
        strings_add(names, imported.name);
}

static bool add_bucket_names(struct catalog *catalog, struct error *err)
{
    const struct repo_filter *filter = &catalog->filter;
    struct bucket *bucket = cache_bucket(catalog->cache);
    AUTO(strings_drop) struct strings names = { 0 };
    struct error ignored; /* they are saved later, and the rest is worth showing */

    for (size_t i = 0; has_names(filter) && i < filter->names->count; i++)
        add_stored_names(filter->names->items[i], &names);
    if (has_names(filter) && names.count == 0)
        return true;
    if (catalog->counts_holders)
        strings_drop(&names);
    if (!bucket_times(bucket, &catalog->bucket_times, err) ||
        (names.count == 0 && !bucket_repositories(bucket, &names, err)))
        return false;
    bucket_save_uses(bucket, &ignored);
    if (catalog->counts_holders)
        return load_all(catalog, &names, err);
    for (size_t i = 0; i < names.count; i++) {
        AUTO(drop_str) char *path = xformat("/%s", names.items[i]);

        strings_add(&catalog->names, path);
    }
    return true;
}

static bool start(struct catalog *catalog, struct error *err)
{
    const struct repo_filter *filter = &catalog->filter;
    bool has_bucket = cache_bucket(catalog->cache);

    catalog->started = true;
    if (has_bucket && !filter->skips_bucket && (!filter->from || *filter->from == '/') &&
        !add_bucket_names(catalog, err))
        return false;
    return (has_bucket && filter->only_pushed) ||
           repository_list(cache_store(catalog->cache), NULL, has_bucket ? "/~" : NULL, SIZE_MAX,
                           &catalog->names, err);
}

bool catalog_next(struct catalog *catalog, struct error *err)
{
    const struct repo_filter *filter = &catalog->filter;

    repo_graph_drop(&catalog->graph);
    if (!catalog->started && !start(catalog, err))
        return false;
    for (struct repo_graph *graph; (graph = loaded_at(catalog, catalog->next_loaded));) {
        catalog->next_loaded++;
        if (is_wanted(filter, &graph->repo)) {
            catalog->graph = *graph;
            *graph = (struct repo_graph){ 0 };
            return true;
        }
    }
    while (catalog->next < catalog->names.count) {
        const char *path = catalog->names.items[catalog->next++];

        if ((filter->only_pushed && *path != '/') || strcmp(path, filter->from ?: "") < 0)
            continue;

        struct repo repo = repo_from_path(path);
        if (is_wanted(filter, &repo))
            return load(catalog, repo, &catalog->graph, err);
    }
    err->kind = 0;
    return false;
}

bool catalog_reload(struct catalog *catalog, struct error *err)
{
    AUTO(repo_graph_drop) struct repo_graph old = catalog->graph;
    struct repo_graph *graph = &catalog->graph;

    *graph = (struct repo_graph){ 0 };
    if (!load(catalog, old.repo, graph, err))
        return false;
    for (uint32_t i = 0; graph->in_bucket && i < graph->node_count; i++) {
        const struct graph_node *before = graph_find(&old, &graph->nodes[i].content.digest);

        graph->nodes[i].content.holders = before ? before->content.holders : 1;
    }
    return true;
}
