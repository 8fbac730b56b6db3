/* One repository in memory: its content, what names what, and its tags. Listing, usage and
 * retention work on this, wherever the repository is kept. Loading it does not count as a use.
 *
 * Ownership: start from { 0 }; repo_graph_drop suits AUTO. Threads: one at a time. */
#pragma once

#include "common/oci/attachment.h"
#include "storage/scan.h"

#define NO_INDEX UINT32_MAX

struct graph_node {
    struct content content;
    int64_t checked; /* in the bucket, when a client last asked whether it exists */
    uint32_t first_edge, edge_count;
    uint32_t parents;     /* the edges that lead here */
    uint32_t tags;        /* without those that attach it to something */
    uint32_t visit;       /* the walk that last reached it */
    bool attached : 1;    /* its subject is in the repository */
    bool has_subject : 1; /* whether or not that is */
    bool lists_referrers : 1;
    bool pinned : 1;
};

struct graph_edge {
    uint32_t from, to;
    uint32_t tag; /* that makes the attachment, or NO_INDEX */
    enum relation kind;
};

enum tag_role {
    ROLE_NAME,
    ROLE_ATTACHMENT,
    ROLE_STRAY, /* it would be an attachment, but the repository lacks its subject */
};

struct graph_tag {
    size_t name; /* for graph_text */
    uint32_t node;
    enum tag_role role;
    int64_t written;
};

struct graph_pin {
    size_t name;
    uint32_t node;
};

struct repo_graph {
    struct repo repo;
    bool in_bucket;
    bool has_damaged_tag;   /* whose manifest cannot be read, so its platforms are not known */
    int64_t now;            /* on the clock of its other times */
    int64_t adopted;        /* what was pushed before this counts as pushed then */
    struct buf stale_marks; /* of manifests that have left the bucket */

    struct graph_node *nodes; /* by digest */
    struct graph_edge *edges; /* by `from`, once it is finished */
    struct graph_tag *tags;   /* by name */
    struct graph_pin *pins;
    uint32_t node_count, edge_count, tag_count, pin_count;

    /* The rest is private. */
    struct buf texts, stack;
    uint32_t *ranges; /* where the nodes with each start of a digest begin */
    unsigned range_bits;
    uint32_t visits;
};

void repo_graph_drop(struct repo_graph *graph);

/* To build one, add all content, then the rest, and finish. Tags must come in the order of their
 * names. What refers to missing content is left out. */
void graph_add_content(struct repo_graph *graph, const struct content *content);
void graph_add_relation(struct repo_graph *graph, enum relation kind, const struct digest *from,
                        const struct digest *to);
void graph_add_tag(struct repo_graph *graph, const char *name, const struct digest *digest,
                   int64_t written);
void graph_add_pin(struct repo_graph *graph, const char *name, const struct digest *manifest);
void graph_finish(struct repo_graph *graph);

struct graph_node *graph_find(struct repo_graph *graph, const struct digest *digest); /* or NULL */
const struct graph_tag *graph_find_tag(const struct repo_graph *graph, const char *name);
const char *graph_text(const struct repo_graph *graph, size_t name);

/* Equal for content that is stored once and that several repositories have. By value. */
struct content_key {
    char text[1 + sizeof(struct digest_text)];
};
struct content_key graph_content_key(const struct repo_graph *graph, const struct content *content);

/* Whether it is a manifest that has a tag of its own, or that nothing else accounts for. */
bool node_is_image(const struct graph_node *node);

/* Visits `root` and what it leads to, each once. `relations` has a bit for each kind to follow. */
#define FOLLOW(relation) (1U << (relation))
#define FOLLOW_ALL (~0U)
typedef void graph_visitor(void *arg, struct graph_node *node);
void graph_walk(struct repo_graph *graph, const struct graph_node *root, unsigned relations,
                graph_visitor *visit, void *arg);

struct image_figures {
    uint64_t size;    /* without attachments and variants */
    int64_t last_use; /* of any of its manifests */
};

struct image_figures graph_measure(struct repo_graph *graph, const struct graph_node *image);
unsigned graph_count_attachments(struct repo_graph *graph, const struct graph_node *image);
