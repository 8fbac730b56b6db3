/* A YAML file as a tree that remembers where each value came from. It knows nothing of the schema.
 * Aliases and merge keys are expanded, and flags and variables can override its values.
 *
 * Ownership: start from { 0 }. The tree owns every node until tree_drop, which wipes them.
 * Threads: one at a time. */
#pragma once

#include "common/error.h"

#define TREE_MAX_SIZE (1 * MIB) /* of the file, and of its text once aliases are expanded */
#define TREE_MAX_DEPTH 16
#define TREE_MAX_NODES 16384 /* keys and values, once aliases are expanded */

enum node_kind { NODE_EMPTY, NODE_TEXT, NODE_LIST, NODE_MAP };

struct node {
    enum node_kind kind;
    const char *key;    /* in a map; otherwise NULL */
    char *text;         /* of NODE_TEXT */
    const char *origin; /* a file, a flag or a variable; borrowed */
    unsigned line;      /* 0 unless the origin is a file */
    struct node *first, *last, *next;
    struct node *older; /* the tree's list of all nodes */
};

struct tree {
    struct node *root, *newest;
};

/* Sets `root`: NODE_EMPTY for a file with no content. `origin` must outlive the tree. */
bool tree_parse(struct tree *tree, const char *origin, const char *bytes, size_t length,
                struct error *err);
void tree_drop(struct tree *tree);

/* A node that is not in the tree yet. Copies `text`; with NULL it is NODE_EMPTY. */
struct node *node_new(struct tree *tree, const char *origin, const char *text);
void node_append(struct node *parent, struct node *child);

/* Puts `value` in a map, or in an empty node, under a copy of `key`, in place of any other. */
void node_set(struct tree *tree, struct node *map, const char *key, struct node *value);

/* Turns "a, b" into a list of its items. Leaves other kinds alone. */
void node_split(struct tree *tree, struct node *node);

/* The member of a map, or NULL. Accepts NULL and other kinds. */
struct node *node_get(const struct node *map, const char *key);

/* "FILE:LINE", or the flag or variable. */
struct node_place {
    char text[320];
};
struct node_place node_place(const struct node *node);

/* Like fail and fail_context, with the node's place in front. */
#define fail_at(err, node, ...) \
    (error_set(err, ERR_INVALID, __VA_ARGS__), fail_context(err, "%s", node_place(node).text))
