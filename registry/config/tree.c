#include "registry/config/tree.h"

#include <stdio.h>
#include <string.h>
#include <yaml.h>

#include "common/table.h"
#include "common/text.h"
#include "registry/config/syntax.h"
#include "registry/config/values.h"

struct node *node_new(struct tree *tree, const char *origin, const char *text)
{
    struct node *node = xalloc(sizeof *node);

    *node = (struct node){
        .kind = text ? NODE_TEXT : NODE_EMPTY,
        .text = xstrdup(text),
        .origin = origin,
        .older = tree->newest,
    };
    tree->newest = node;
    return node;
}

void tree_drop(struct tree *tree)
{
    while (tree->newest) {
        AUTO(drop_mem) struct node *node = tree->newest;

        tree->newest = node->older;
        drop_secret(&node->text);
    }
    tree->root = NULL;
}

void node_append(struct node *parent, struct node *child)
{
    *(parent->last ? &parent->last->next : &parent->first) = child;
    parent->last = child;
    child->next = NULL;
}

struct node *node_get(const struct node *map, const char *key)
{
    struct node *member = map && map->kind == NODE_MAP ? map->first : NULL;

    while (member && !text_equal(member->key, key))
        member = member->next;
    return member;
}

void node_set(struct tree *tree, struct node *map, const char *key, struct node *value)
{
    struct node *rest = TAKE(map->first);

    map->kind = NODE_MAP;
    map->last = NULL;
    while (rest) {
        struct node *member = rest;

        rest = member->next;
        if (!text_equal(member->key, key))
            node_append(map, member);
    }
    value->key = node_new(tree, value->origin, key)->text;
    node_append(map, value);
}

void node_split(struct tree *tree, struct node *node)
{
    if (node->kind != NODE_TEXT)
        return;

    node->kind = NODE_LIST;
    for (char *rest = node->text; rest;) {
        const char *item = text_trim(strsep(&rest, ","));

        if (!*item)
            continue;
        node_append(node, node_new(tree, node->origin, item));
        node->last->line = node->line;
    }
}

struct node_place node_place(const struct node *node)
{
    struct node_place out;

    if (node->line)
        snprintf(out.text, sizeof out.text, "%.300s:%u", node->origin, node->line);
    else
        TEXT_COPY(out.text, node->origin);
    return out;
}

/* libyaml's own loader has no limits and keeps duplicate keys, so the tree is built from events. */
struct tree_builder {
    struct tree *tree;
    const char *origin, *bytes;
    size_t length;
    yaml_parser_t parser;
    yaml_event_t event; /* the one being handled */
    struct table anchors;
    size_t nodes, text_size;
    struct error *err;
};

static void builder_drop(struct tree_builder *b)
{
    yaml_event_delete(&b->event);
    yaml_parser_delete(&b->parser);
    table_clear(&b->anchors, NULL);
}

static unsigned current_line(const struct tree_builder *b)
{
    return (unsigned)b->event.start_mark.line + 1;
}

static bool refuse(struct tree_builder *b, const char *why)
{
    return fail(b->err, ERR_INVALID, "%s:%u: %s", b->origin, current_line(b), why);
}

static bool advance(struct tree_builder *b)
{
    yaml_event_delete(&b->event);
    return yaml_parser_parse(&b->parser, &b->event) ||
           syntax_explain(&b->parser, b->origin, b->bytes, b->length, b->err);
}

/* Every node of the file is made here, so that aliases cannot multiply past the limits. */
static bool add_node(struct tree_builder *b, const char *text, unsigned depth, struct node **out)
{
    b->text_size += text ? strlen(text) : 0;
    if (depth > TREE_MAX_DEPTH)
        return fail(b->err, ERR_INVALID,
                    "%s:%u: nested deeper than the limit of %d levels" FIX "check the indentation",
                    b->origin, current_line(b), TREE_MAX_DEPTH);
    if (++b->nodes > TREE_MAX_NODES || b->text_size > TREE_MAX_SIZE)
        return fail(
            b->err, ERR_TOO_LARGE,
            "%s:%u: past the limit of %d keys and values or %s of text, with aliases expanded" FIX
            "use patterns to shorten the file",
            b->origin, current_line(b), TREE_MAX_NODES, human_size(TREE_MAX_SIZE).text);
    *out = node_new(b->tree, b->origin, text);
    (*out)->line = current_line(b);
    return true;
}

static bool copy_node(struct tree_builder *b, const struct node *from, unsigned depth,
                      struct node **out)
{
    if (!add_node(b, from->text, depth, out))
        return false;
    (*out)->kind = from->kind;
    (*out)->line = from->line;
    for (const struct node *child = from->first; child; child = child->next) {
        struct node *copy;

        if (!copy_node(b, child, depth + 1, &copy))
            return false;
        copy->key = child->key;
        node_append(*out, copy);
    }
    return true;
}

static bool build_alias(struct tree_builder *b, unsigned depth, struct node **out)
{
    const struct node *target = table_get(&b->anchors, (const char *)b->event.data.alias.anchor);

    if (!target)
        return refuse(b, "* starts an alias, and no such anchor comes before it; "
                         "put a value that starts with * in quotes");
    return copy_node(b, target, depth, out);
}

static bool build_scalar(struct tree_builder *b, unsigned depth, struct node **out)
{
    const char *text = (const char *)b->event.data.scalar.value;
    const char *tag = (const char *)b->event.data.scalar.tag;
    bool plain = b->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    bool null = !*text || text_equal(text, "~") || strcasecmp(text, "null") == 0;
    const char *mistake = plain ? syntax_check_plain(text) : NULL;

    if (strlen(text) != b->event.data.scalar.length)
        return refuse(b, "a value holds a NUL character; remove it");
    if (tag && !text_equal(tag, YAML_STR_TAG) && !text_equal(tag, YAML_INT_TAG) &&
        !text_equal(tag, YAML_BOOL_TAG))
        return refuse(b, "! starts a YAML tag; put a value that starts with ! in quotes");
    if (mistake)
        return refuse(b, mistake);
    return add_node(b, plain && null && !tag ? NULL : text, depth, out);
}

static bool build(struct tree_builder *b, unsigned depth, struct node **out);

static bool build_list(struct tree_builder *b, unsigned depth, struct node **out)
{
    if (!add_node(b, NULL, depth, out))
        return false;
    (*out)->kind = NODE_LIST;

    while (advance(b)) {
        struct node *item;

        if (b->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        if (!build(b, depth + 1, &item))
            return false;
        node_append(*out, item);
    }
    return false;
}

/* Applies a merge key ("<<"). Keys that `map` already has are kept. */
static bool merge(struct tree_builder *b, struct node *map, const struct node *from, unsigned depth)
{
    if (from->kind != NODE_MAP && from->kind != NODE_LIST)
        return fail_at(b->err, from, "<< merges keys" FIX "give it an alias of a section");

    for (const struct node *child = from->first; child; child = child->next) {
        struct node *copy;

        if (from->kind == NODE_LIST && !merge(b, map, child, depth))
            return false;
        if (from->kind == NODE_LIST || node_get(map, child->key))
            continue;
        if (!copy_node(b, child, depth + 1, &copy))
            return false;
        copy->key = child->key;
        node_append(map, copy);
    }
    return true;
}

static bool build_member(struct tree_builder *b, struct node *map, unsigned depth,
                         struct node **merged)
{
    struct node *key, *value;

    if (!build(b, depth, &key))
        return false;
    if (key->kind != NODE_TEXT)
        return fail_at(b->err, key,
                       "a key must be text" FIX
                       "put one with brackets or braces in quotes, and fill in any {{ template }}");

    bool merges = text_equal(key->text, "<<");
    const struct node *earlier = merges ? *merged : node_get(map, key->text);
    if (earlier)
        return fail_at(b->err, key, "\"%s\" is already set on line %u" FIX "keep one of the two",
                       value_shown(key->text).text, earlier->line);
    if (!advance(b) || !build(b, depth, &value))
        return false;

    value->key = key->text;
    value->line = key->line;
    if (merges)
        *merged = value;
    else
        node_append(map, value);
    return true;
}

static bool build_map(struct tree_builder *b, unsigned depth, struct node **out)
{
    struct node *merged = NULL;

    if (!add_node(b, NULL, depth, out))
        return false;
    (*out)->kind = NODE_MAP;

    while (advance(b)) {
        if (b->event.type == YAML_MAPPING_END_EVENT)
            return !merged || merge(b, *out, merged, depth);
        if (!build_member(b, *out, depth + 1, &merged))
            return false;
    }
    return false;
}

/* Builds the value that the current event starts. */
static bool build(struct tree_builder *b, unsigned depth, struct node **out)
{
    const yaml_event_t *event = &b->event;
    bool scalar = event->type == YAML_SCALAR_EVENT, list = event->type == YAML_SEQUENCE_START_EVENT;

    if (event->type == YAML_ALIAS_EVENT)
        return build_alias(b, depth, out);

    const yaml_char_t *name = scalar ? event->data.scalar.anchor
                              : list ? event->data.sequence_start.anchor
                                     : event->data.mapping_start.anchor;
    AUTO(drop_secret) char *anchor = xstrdup((const char *)name);

    if (!(scalar ? build_scalar : list ? build_list : build_map)(b, depth, out))
        return false;
    /* The anchor is registered last, so that a value cannot contain itself. */
    if (anchor)
        table_put(&b->anchors, anchor, *out);
    return true;
}

/* Templates leave stray "---" lines, so only documents with content count. */
static bool build_stream(struct tree_builder *b)
{
    while (advance(b)) {
        struct node *root;

        if (b->event.type == YAML_STREAM_END_EVENT)
            return true;
        if (b->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        if (!advance(b) || !build(b, 0, &root))
            return false;
        if (root->kind != NODE_EMPTY && b->tree->root->kind != NODE_EMPTY)
            return fail_at(b->err, root,
                           "a second YAML document starts here" FIX
                           "remove the --- before it, and give each key once");
        if (root->kind != NODE_EMPTY)
            b->tree->root = root;
    }
    return false;
}

bool tree_parse(struct tree *tree, const char *origin, const char *bytes, size_t length,
                struct error *err)
{
    AUTO(builder_drop) struct tree_builder b = { tree, origin, bytes, length, .err = err };

    must(yaml_parser_initialize(&b.parser) ? &b : NULL);
    yaml_parser_set_input_string(&b.parser, (const unsigned char *)bytes, length);
    /* libyaml recognises UTF-16 only by a byte order mark. */
    if (length >= 2 && !bytes[0] != !bytes[1])
        yaml_parser_set_encoding(&b.parser,
                                 bytes[0] ? YAML_UTF16LE_ENCODING : YAML_UTF16BE_ENCODING);

    tree->root = node_new(tree, origin, NULL);
    return build_stream(&b);
}
