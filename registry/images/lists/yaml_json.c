#include "registry/images/lists/yaml_json.h"

#include <string.h>
#include <yaml.h>

#include "common/table.h"
#include "registry/config/syntax.h"

/* An alias shares its anchor's value, but counts towards the limits as a copy would. */
struct yaml_anchor {
    json_t *value;
    size_t count;
    unsigned height;
};

struct yaml_input {
    const char *origin, *text;
    yaml_parser_t parser;
    yaml_event_t event; /* the one being handled */
    struct table anchors;
    size_t count;     /* of the values so far */
    unsigned deepest; /* within the value being read */
    struct error *err;
};

static void anchor_free(void *pointer)
{
    AUTO(drop_mem) struct yaml_anchor *anchor = pointer;

    if (anchor)
        json_decref(anchor->value);
}

static void input_drop(struct yaml_input *in)
{
    yaml_event_delete(&in->event);
    yaml_parser_delete(&in->parser);
    table_clear(&in->anchors, anchor_free);
}

#define refuse(in, ...)                              \
    (error_set((in)->err, ERR_INVALID, __VA_ARGS__), \
     fail_context((in)->err, "%s:%zu", (in)->origin, (in)->event.start_mark.line + 1))

static bool advance(struct yaml_input *in)
{
    yaml_event_delete(&in->event);
    return yaml_parser_parse(&in->parser, &in->event) ||
           syntax_explain(&in->parser, in->origin, in->text, strlen(in->text), in->err);
}

static bool count_values(struct yaml_input *in, size_t count, unsigned depth)
{
    in->count += count;
    in->deepest = MAX(in->deepest, depth);
    if (depth > YAML_JSON_MAX_DEPTH)
        return refuse(in, "nested deeper than the limit of %d levels", YAML_JSON_MAX_DEPTH);
    return in->count <= YAML_JSON_MAX_VALUES ||
           refuse(in, "past the limit of %d values, with aliases expanded", YAML_JSON_MAX_VALUES);
}

/* These set `*out`, for the caller to json_decref, even if they then fail. */
static bool read_value(struct yaml_input *in, unsigned depth, json_t **out);

static bool read_alias(struct yaml_input *in, unsigned depth, json_t **out)
{
    const struct yaml_anchor *anchor =
        table_get(&in->anchors, (const char *)in->event.data.alias.anchor);

    if (!anchor)
        return refuse(in, "* starts an alias, and no such anchor comes before it");
    *out = json_incref(anchor->value);
    return count_values(in, anchor->count, depth + anchor->height);
}

static bool read_scalar(struct yaml_input *in, UNUSED unsigned depth, json_t **out)
{
    const char *text = (const char *)in->event.data.scalar.value;
    bool plain = in->event.data.scalar.style == YAML_PLAIN_SCALAR_STYLE;

    if (plain && (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0))
        *out = json_null();
    else
        *out = must(json_stringn_nocheck(text, in->event.data.scalar.length));
    return true;
}

static bool read_sequence(struct yaml_input *in, unsigned depth, json_t **out)
{
    *out = json_array();
    while (advance(in)) {
        json_auto_t *item = NULL;

        if (in->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        if (!read_value(in, depth + 1, &item))
            return false;
        json_array_append(*out, item);
    }
    return false;
}

/* The value of "<<" is a mapping or a sequence of them. The keys of `map` itself win. */
static void merge(json_t *map, json_t *from)
{
    json_object_update_missing(map, from);
    for (size_t i = 0; i < json_array_size(from); i++)
        json_object_update_missing(map, json_array_get(from, i));
}

static bool read_member(struct yaml_input *in, unsigned depth, json_t *map)
{
    json_auto_t *key = NULL, *value = NULL;

    if (!read_value(in, depth + 1, &key))
        return false;
    if (json_is_object(key) || json_is_array(key))
        return refuse(in,
                      "this looks like a {{ template }}; render it first, as helm template does");

    const char *name = json_string_value(key) ?: "null";

    /* Nested duplicate keys override, as in kubectl. At the top, that would hide a document. */
    if (depth == 0 && json_object_get(map, name))
        return refuse(in, "\"%.60s\" comes twice; put a line of --- between two documents", name);
    if (!advance(in) || !read_value(in, depth + 1, &value))
        return false;
    json_object_set_nocheck(map, name, value);
    return true;
}

static bool read_mapping(struct yaml_input *in, unsigned depth, json_t **out)
{
    *out = json_object();
    while (advance(in)) {
        if (in->event.type == YAML_MAPPING_END_EVENT) {
            json_auto_t *merged = json_incref(json_object_get(*out, "<<"));

            json_object_del(*out, "<<");
            merge(*out, merged);
            return true;
        }
        if (!read_member(in, depth, *out))
            return false;
    }
    return false;
}

static bool read_value(struct yaml_input *in, unsigned depth, json_t **out)
{
    const yaml_event_t *event = &in->event;

    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(in, depth, out);

    bool scalar = event->type == YAML_SCALAR_EVENT, list = event->type == YAML_SEQUENCE_START_EVENT;
    const yaml_char_t *written = scalar ? event->data.scalar.anchor
                                 : list ? event->data.sequence_start.anchor
                                        : event->data.mapping_start.anchor;
    AUTO(drop_str) char *name = xstrdup((const char *)written);
    unsigned deepest_before = in->deepest;
    size_t count_before = in->count;

    in->deepest = 0;
    if (!count_values(in, 1, depth) || !(scalar ? read_scalar
                                         : list ? read_sequence
                                                : read_mapping)(in, depth, out))
        return false;

    /* The anchor is registered last, so that a value cannot contain itself. */
    if (name) {
        struct yaml_anchor *anchor = xalloc(sizeof *anchor);

        *anchor = (struct yaml_anchor){ json_incref(*out), in->count - count_before,
                                        in->deepest - depth };
        anchor_free(table_put(&in->anchors, name, anchor));
    }
    in->deepest = MAX(in->deepest, deepest_before);
    return true;
}

json_t *yaml_json_parse(const char *origin, const char *text, struct error *err)
{
    AUTO(input_drop) struct yaml_input in = { origin, text, .err = err };
    json_auto_t *documents = json_array();

    must(yaml_parser_initialize(&in.parser) ? &in : NULL);
    yaml_parser_set_input_string(&in.parser, (const unsigned char *)text, strlen(text));
    while (advance(&in)) {
        json_auto_t *document = NULL;

        if (in.event.type == YAML_STREAM_END_EVENT)
            return TAKE(documents);
        if (in.event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        if (!advance(&in) || !read_value(&in, 0, &document))
            return NULL;
        json_array_append(documents, document);
    }
    return NULL;
}
