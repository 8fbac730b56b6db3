#include "registry/node/yaml_edit.h"

#include <stdlib.h>
#include <string.h>
#include <yaml.h>

#include "common/buf.h"
#include "common/text.h"

#define MARK " # stowage node-config"
#define REPLACED "# stowage node-config replaces: "
#define INDENT 2

static bool is_marked(const char *line)
{
    return memmem(line, strcspn(line, "\n"), MARK, strlen(MARK));
}

static const char *line_at(const char *text, size_t index)
{
    while (index-- && *text) {
        text = strchrnul(text, '\n');
        text += *text != '\0';
    }
    return text;
}

bool yaml_line_is_ours(const char *text, unsigned number)
{
    return number && is_marked(line_at(text, number - 1));
}

static bool has_user_child(const char *key_line)
{
    size_t depth = strspn(key_line, " ");

    if (key_line[depth] == '-' || key_line[strcspn(key_line, "#") - 2] != ':')
        return false;
    for (const char *line = line_at(key_line, 1); *line; line = line_at(line, 1)) {
        size_t indent = strspn(line, " ");

        if (strchr("#\r\n", line[indent]))
            continue;
        if (indent < depth || (indent == depth && line[indent] != '-'))
            return false;
        if (!is_marked(line))
            return true;
    }
    return false;
}

/* Whether the empty value on a line that we replaced would clash with lines that others added. */
static bool is_filled(const char *replaced)
{
    const char *line = line_at(replaced, 1);

    if (memchr(replaced, ':', strcspn(replaced, "#\n")))
        return !is_marked(line) || (strcspn(line, "#") >= 2 && has_user_child(line));

    /* It was the whole document. */
    for (; *line; line = line_at(line, 1))
        if (!is_marked(line) && !strchr("#\r\n", line[strspn(line, " ")]))
            return true;
    return false;
}

char *yaml_strip(const char *text)
{
    struct buf kept = { 0 };

    for (const char *line = text; *line; line = line_at(line, 1)) {
        const char *replaced = text_after(line, REPLACED), *start = replaced ?: line;

        if (replaced ? !is_filled(replaced)
                     : !is_marked(line) || strcspn(line, "#") < 2 || has_user_child(line))
            buf_add(&kept, start, (size_t)(line_at(line, 1) - start));
    }
    return buf_take(&kept);
}

char *yaml_undo(const char *text, const char *original)
{
    AUTO(drop_secret) char *stripped = yaml_strip(text);
    struct buf out = { 0 };

    for (const char *line = stripped; *line; line = line_at(line, 1)) {
        int length = (int)strcspn(line, "\n");
        const char *next = line_at(line, 1), *items = next + strspn(next, " ");
        const char *mark = memmem(line, (size_t)length, MARK, strlen(MARK));
        AUTO(drop_secret)
        char *joined = xformat("%.*s%.*s", length, line, (int)strcspn(items, "\n"), items);

        if (mark) {
            buf_printf(&out, "%.*s\n", (int)(mark - line), line);
        } else if (length && line[length - 1] == '[' && !strchr("\n", *items) && original &&
                   strstr(original, joined)) {
            buf_printf(&out, "%s\n", joined);
            line = next;
        } else {
            buf_add(&out, line, (size_t)(next - line));
        }
    }
    return buf_take(&out);
}

struct yaml_addition {
    const char *text;
    const char *const *keys; /* those that are missing */
    const char *value;
    bool is_item;
};

static char *insert_lines(const struct yaml_addition *add, size_t before_line, size_t indent)
{
    const char *at = line_at(add->text, before_line);
    struct buf out = { 0 };

    buf_add(&out, add->text, (size_t)(at - add->text));
    if (at > add->text && at[-1] != '\n')
        buf_add_str(&out, "\n");
    for (const char *const *key = add->keys; *key; key++, indent += INDENT) {
        const char *quote = (*key)[strspn(*key, "abcdefghijklmnopqrstuvwxyz_")] ? "\"" : "";

        buf_printf(&out, "%*s%s%s%s:", (int)indent, "", quote, *key, quote);
        if (!key[1] && !add->is_item)
            buf_printf(&out, " \"%s\"", add->value);
        buf_add_str(&out, MARK "\n");
    }
    if (add->is_item)
        buf_printf(&out, "%*s- \"%s\"" MARK "\n", (int)indent, "", add->value);
    buf_add_str(&out, at);
    return buf_take(&out);
}

/* In [a, b] our item needs a line to itself, so the line is broken after the bracket. */
static char *insert_in_brackets(const struct yaml_addition *add, const yaml_node_t *key,
                                const yaml_node_t *list)
{
    const char *line = line_at(add->text, list->start_mark.line);
    const char *rest = line + strcspn(line, "[\n");
    int indent = (int)key->start_mark.column + INDENT;

    if (*rest++ != '[' || (size_t)(rest - line) != list->start_mark.column + 1)
        return NULL;

    bool is_broken = *rest == '\n';
    return xformat("%.*s\n%*s\"%s\"," MARK "\n%*s%s", (int)(rest - add->text), add->text, indent,
                   "", add->value, is_broken ? 0 : indent, "", rest + is_broken);
}

static bool is_empty(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.length == 0 &&
           node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

/* `{}`, `null` or `~`. */
static bool is_empty_value(const yaml_node_t *node)
{
    if (node->type == YAML_MAPPING_NODE)
        return node->data.mapping.pairs.start == node->data.mapping.pairs.top;
    if (node->type != YAML_SCALAR_NODE || node->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return false;
    return text_equal((char *)node->data.scalar.value, "~") ||
           strcasecmp((char *)node->data.scalar.value, "null") == 0;
}

/* Turns the line of `first` and `last` into a comment, and adds our lines below it. */
static char *replace_line(struct yaml_addition add, const yaml_node_t *first,
                          const yaml_node_t *last, size_t indent)
{
    const char *line = line_at(add.text, first->start_mark.line);
    AUTO(drop_secret)
    char *text = xformat("%.*s" REPLACED "%s", (int)(line - add.text), add.text, line);

    add.text = text;
    return first->start_mark.line == last->end_mark.line
               ? insert_lines(&add, first->start_mark.line + 1, indent)
               : NULL;
}

static bool starts_line(const char *text, const yaml_node_t *node)
{
    return strspn(line_at(text, node->start_mark.line), " ") == node->start_mark.column;
}

static const yaml_node_pair_t *find_pair(yaml_document_t *document, const yaml_node_t *map,
                                         const char *name)
{
    for (const yaml_node_pair_t *pair = map->data.mapping.pairs.start;
         pair < map->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(document, pair->key);

        if (key->type == YAML_SCALAR_NODE && text_equal((char *)key->data.scalar.value, name))
            return pair;
    }
    return NULL;
}

static char *insert_item(const struct yaml_addition *add, const yaml_node_t *key,
                         const yaml_node_t *list)
{
    if (!add->is_item || list->type != YAML_SEQUENCE_NODE)
        return NULL;
    if (list->data.sequence.style == YAML_FLOW_SEQUENCE_STYLE)
        return insert_in_brackets(add, key, list);
    return starts_line(add->text, list)
               ? insert_lines(add, list->start_mark.line, list->start_mark.column)
               : NULL;
}

static char *insert(yaml_document_t *document, struct yaml_addition add)
{
    const yaml_node_t *node = yaml_document_get_root_node(document), *key = NULL;

    if (!node || is_empty(node))
        return insert_lines(&add, SIZE_MAX, 0);
    if (is_empty_value(node))
        return replace_line(add, node, node, 0);
    for (; *add.keys; add.keys++) {
        if (node->type != YAML_MAPPING_NODE ||
            node->data.mapping.style == YAML_FLOW_MAPPING_STYLE || !starts_line(add.text, node) ||
            find_pair(document, node, "<<"))
            return NULL;

        const yaml_node_pair_t *pair = find_pair(document, node, *add.keys);
        if (!pair)
            return insert_lines(&add,
                                key ? key->end_mark.line + 1
                                    : node->end_mark.line + (node->end_mark.column > 0),
                                node->start_mark.column);
        key = yaml_document_get_node(document, pair->key);
        node = yaml_document_get_node(document, pair->value);

        /* An alias, or an anchor that one may refer to: an edit would show in two places. */
        const char *line = line_at(add.text, key->start_mark.line);
        if (pair->value < pair->key || memchr(line, '&', strcspn(line, "#\n")))
            return NULL;
        if (is_empty_value(node))
            return replace_line(add, key, node, key->start_mark.column);
        if (is_empty(node) && (add.keys[1] || add.is_item)) {
            add.keys++;
            return insert_lines(&add, key->end_mark.line + 1, key->start_mark.column + INDENT);
        }
    }
    return key ? insert_item(&add, key, node) : NULL;
}

static bool load(const char *text, yaml_document_t *document, struct error *err)
{
    yaml_parser_t parser;

    if (!yaml_parser_initialize(&parser))
        abort();
    yaml_parser_set_input_string(&parser, (const unsigned char *)text, strlen(text));

    bool ok = yaml_parser_load(&parser, document) ||
              fail(err, ERR_INVALID, "line %zu: %s", parser.problem_mark.line + 1, parser.problem);
    yaml_parser_delete(&parser);
    return ok;
}

char *yaml_add(const char *text, const char *const *keys, const char *value, bool is_item,
               struct error *err)
{
    AUTO(drop_secret) char *result = NULL;
    yaml_document_t document;

    if (!load(text, &document, err))
        return NULL;
    result = insert(&document, (struct yaml_addition){ text, keys, value, is_item });
    yaml_document_delete(&document);
    if (result && load(result, &document, err)) {
        yaml_document_delete(&document);
        return TAKE(result);
    }
    error_set(err, ERR_INVALID,
              "`%s` is written with braces or anchors, or is not what it should be, at \"%s\"",
              keys[0], keys[1] ? keys[1] : keys[0]);
    return NULL;
}
