#include "registry/config/reader.h"

#include <string.h>

#include "common/buf.h"
#include "registry/config/logins.h"
#include "registry/config/paths.h"
#include "registry/config/suggest.h"
#include "registry/config/values.h"

_Static_assert(sizeof(enum anonymous) == sizeof(unsigned), "choices are stored as unsigned");

void reader_warn(struct config_reader *reader, const struct node *node, const char *message)
{
    AUTO(drop_str) char *warning = xformat("%s: %s", node_place(node).text, message);

    strings_add(&reader->config->warnings, warning);
}

static bool parse_number(const struct setting *setting, const char *text, void *field,
                         struct error *err)
{
    bool (*parse)(const char *, uint64_t *, struct error *) =
        setting->type == SETTING_COUNT  ? value_count
        : setting->type == SETTING_SIZE ? value_size
                                        : value_duration;
    uint64_t value, min, max;

    if (!parse(text, &value, err) || !parse(setting->min, &min, err) ||
        !parse(setting->max, &max, err))
        return false;
    if (value < min || value > max)
        return fail(err, ERR_INVALID, "%s is too %s" FIX "use a value from %s to %s",
                    value_shown(text).text, value < min ? "small" : "large", setting->min,
                    setting->max);

    if (setting->type == SETTING_COUNT)
        *(unsigned *)field = (unsigned)value;
    else
        *(uint64_t *)field = value;
    return true;
}

/* Adds to the field, which starts at zero, so this reads both one choice and a set of them. */
static bool parse_choice(const struct choice *choices, const char *text, unsigned *field,
                         struct error *err)
{
    AUTO(buf_drop) struct buf words = { 0 };

    for (const struct choice *choice = choices; choice->word; choice++) {
        if (strcasecmp(text, choice->word) == 0) {
            *field |= choice->value;
            return true;
        }
        if (!choice->unlisted)
            buf_printf(&words, "%s%s", words.length ? ", " : "", choice->word);
    }
    return fail(err, ERR_INVALID, "\"%s\" is not a choice" FIX "use one of %s",
                value_shown(text).text, words.data);
}

static bool add_item(struct strings *list, char *parsed)
{
    AUTO(drop_str) char *item = parsed;

    if (item && !strings_contain(list, item))
        strings_add(list, item);
    return item;
}

static bool parse_text(struct config_reader *reader, const struct setting *setting,
                       struct node *node, void *field)
{
    const char *text = setting->type == SETTING_SECRET ? node->text : text_trim(node->text);
    struct config *config = reader->config;
    struct error *err = reader->err;

    switch (setting->type) {
    case SETTING_LIST:
        return add_item(field, setting->parse(text, err));
    case SETTING_PATHS:
        return add_item(field,
                        path_resolve(node->line ? reader->folder : NULL, text, setting->path, err));
    case SETTING_PATH:
        *(char **)field =
            path_resolve(node->line ? reader->folder : NULL, text, setting->path, err);
        return *(char **)field;
    case SETTING_BOOL:
        return value_bool(text, field, err);
    case SETTING_COUNT:
    case SETTING_SIZE:
    case SETTING_DURATION:
        return parse_number(setting, text, field, err);
    case SETTING_CHOICE:
    case SETTING_CHOICES:
        return parse_choice(setting->choices, text, field, err);
    case SETTING_LISTEN:
        return value_listen(text, &config->listen_host, &config->listen_port, err);
    default:
        *(char **)field = setting->parse(text, err);
        return *(char **)field;
    }
}

static bool read_scalar(struct config_reader *reader, const struct setting *setting,
                        struct node *node, void *field)
{
    if (node->kind == NODE_EMPTY)
        return fail_at(reader->err, node, "%s has an empty item" FIX "remove it", setting->key);
    if (node->kind != NODE_TEXT)
        return fail_at(reader->err, node,
                       "%s takes plain text here, not %s" FIX
                       "write it on the same line, in quotes if it has brackets, braces or colons",
                       setting->key, node->kind == NODE_LIST ? "a list" : "keys of its own");
    if (parse_text(reader, setting, node, field))
        return true;
    return fail_at(reader->err, node, "%s: %s%s", setting->key, error_message(reader->err).text,
                   setting->type == SETTING_PATH ? "" : text_non_ascii_note(node->text));
}

static bool read_list(struct config_reader *reader, const struct setting *setting,
                      struct node *node, void *field)
{
    node_split(reader->tree, node);
    if (node->kind != NODE_LIST)
        return fail_at(reader->err, node, "%s takes a list" FIX "write it like [one, two]",
                       setting->key);
    if (!node->first && setting->needs_items)
        return fail_at(reader->err, node,
                       "%s is empty" FIX "list some, or remove the key to mean all", setting->key);

    for (struct node *item = node->first; item; item = item->next)
        if (!read_scalar(reader, setting, item, field))
            return false;
    return true;
}

static bool read_section(struct config_reader *reader, const struct section *section,
                         struct node *node, void *target);

/* Templates write an unset value as nothing or as "". */
static bool is_unset(const struct node *node)
{
    return !node || node->kind == NODE_EMPTY ||
           (node->kind == NODE_TEXT && !node->text[strspn(node->text, " \t\r\n")]);
}

static bool check_has_keys(struct config_reader *reader, const struct section *section,
                           const struct node *node)
{
    if (node->kind != NODE_MAP && !is_unset(node))
        return fail_at(reader->err, node,
                       "expected keys %s, not %s" FIX
                       "write them like \"%s: ...\", with a space after the colon",
                       section->name, node->kind == NODE_LIST ? "a list" : "plain text",
                       section->settings->key);
    return true;
}

static size_t count_children(const struct node *node)
{
    size_t count = 0;

    for (const struct node *child = node->first; child; child = child->next)
        count++;
    return count;
}

static bool read_items(struct config_reader *reader, const struct setting *setting,
                       struct node *node, char *field)
{
    size_t *count = (size_t *)(field - setting->offset + setting->count_offset);

    if (node->kind != NODE_LIST)
        return fail_at(reader->err, node, "%s takes a list" FIX "start each item with \"- %s:\"",
                       setting->key, setting->section->settings->key);
    if (count_children(node) > setting->max_items)
        return fail_at(reader->err, node,
                       "%s has more than the limit of %zu items" FIX "use patterns", setting->key,
                       setting->max_items);

    char *items = xalloc(count_children(node) * setting->item_size);
    memcpy(field, &items, sizeof items);
    for (struct node *item = node->first; item; item = item->next)
        if (!read_section(reader, setting->section, item, items + (*count)++ * setting->item_size))
            return false;
    return true;
}

static bool read_preload(struct config_reader *reader, const struct section *section,
                         struct node *node, struct config *config)
{
    node_split(reader->tree, node);
    if (node->kind != NODE_LIST)
        return fail_at(reader->err, node,
                       "preload takes a list" FIX "start each image with \"- \"");
    if (count_children(node) > CONFIG_MAX_PRELOAD)
        return fail_at(reader->err, node, "there are more than the limit of %d images to preload",
                       CONFIG_MAX_PRELOAD);

    config->preload = xalloc(count_children(node) * sizeof *config->preload);
    for (struct node *item = node->first; item; item = item->next) {
        if (item->kind == NODE_TEXT) {
            struct node *name = node_new(reader->tree, item->origin, item->text);

            name->line = item->line;
            node_set(reader->tree, item, "image", name);
        }
        if (!read_section(reader, section, item, &config->preload[config->preload_count++]))
            return false;
    }
    return true;
}

struct node *reader_find_host(const struct node *upstreams, const char *written)
{
    struct error ignored; /* reported when the entry is read */
    AUTO(drop_str) char *host = value_host_pattern(written, &ignored);

    for (struct node *entry = upstreams->first; host && entry; entry = entry->next) {
        AUTO(drop_str) char *name = value_host_pattern(entry->key, &ignored);

        if (text_equal(name, host))
            return entry;
    }
    return NULL;
}

bool reader_map_hosts(struct config_reader *reader, struct node *upstreams)
{
    if (upstreams->kind == NODE_TEXT && strcasecmp(text_trim(upstreams->text), "none") == 0)
        upstreams->kind = NODE_MAP;
    node_split(reader->tree, upstreams);
    if (upstreams->kind != NODE_LIST)
        return true;

    for (struct node *item = upstreams->first; item; item = item->next) {
        if (item->kind != NODE_TEXT)
            return fail_at(reader->err, item,
                           "a list of upstreams holds only hosts" FIX
                           "to give settings, drop the dashes and make each host a key, like "
                           "\"ghcr.io: {tag_ttl: 5m}\"");
        item->key = text_trim(item->text);
        item->kind = NODE_EMPTY;
    }
    upstreams->kind = NODE_MAP;
    return true;
}

static bool read_upstream(struct config_reader *reader, struct node *node)
{
    struct config *config = reader->config;

    if (node->kind != NODE_MAP && node->kind != NODE_EMPTY &&
        schema_find(&schema_upstream, node->key))
        return fail_at(reader->err, node,
                       "%s is a setting, not a host" FIX "indent it under its host", node->key);

    AUTO(drop_str) char *name = value_host_pattern(node->key, reader->err);
    if (!name)
        return fail_at(reader->err, node, "upstream \"%s\": %s%s", value_shown(node->key).text,
                       error_message(reader->err).text, text_non_ascii_note(node->key));
    for (size_t i = 0; i < config->upstream_count; i++)
        if (text_equal(config->upstreams[i].name, name))
            return fail_at(reader->err, node,
                           "upstream \"%s\" is %s, which is already listed" FIX "merge the two",
                           value_shown(node->key).text, name);

    struct config_upstream *upstream = &config->upstreams[config->upstream_count++];
    upstream->is_pattern = strchr(name, '*');
    upstream->name = TAKE(name);
    return read_section(reader, &schema_upstream, node, upstream);
}

static bool check_upstream_count(struct config_reader *reader, const struct node *node)
{
    return count_children(node) <= CONFIG_MAX_UPSTREAMS ||
           fail_at(reader->err, node,
                   "there are more than the limit of %d upstreams" FIX "use patterns",
                   CONFIG_MAX_UPSTREAMS);
}

/* A host that is listed already keeps the settings that `extra` does not give, so that adding a
 * login cannot drop its url and send that login elsewhere. */
static bool merge_upstreams(struct config_reader *reader, struct node *upstreams,
                            struct node *extra)
{
    if (!reader_map_hosts(reader, extra) || !check_upstream_count(reader, extra))
        return false;

    for (struct node *entry = extra->first, *next; entry; entry = next) {
        struct node *known = reader_find_host(upstreams, entry->key);

        next = entry->next;
        if (!known) {
            node_append(upstreams, entry);
            continue;
        }
        if (!check_has_keys(reader, &schema_upstream, known) ||
            !check_has_keys(reader, &schema_upstream, entry))
            return false;
        if (strstr(entry->key, "://"))
            known->key = entry->key;
        for (struct node *member = entry->first, *after; member; member = after) {
            after = member->next;
            node_set(reader->tree, known, member->key, member);
        }
    }
    extra->first = extra->last = NULL;
    return check_upstream_count(reader, upstreams);
}

static bool read_upstreams(struct config_reader *reader, struct node *node)
{
    struct node *extra = node_get(reader->tree->root, "extra_upstreams");

    if (node->kind == NODE_EMPTY && is_unset(extra))
        reader_warn(reader, node,
                    "upstreams is empty, so nothing is cached; remove the key for the default "
                    "list, or write {} to mean none");
    if (!reader_map_hosts(reader, node) || !check_upstream_count(reader, node) ||
        (!is_unset(extra) && !merge_upstreams(reader, node, extra)))
        return false;

    reader->config->upstreams = xalloc(count_children(node) * sizeof(struct config_upstream));
    for (struct node *entry = node->first; entry; entry = entry->next)
        if (!read_upstream(reader, entry))
            return false;
    return true;
}

static bool read_setting(struct config_reader *reader, const struct setting *setting,
                         struct node *node, void *field)
{
    /* An empty list of upstreams means none, so it must not fall back to the public defaults. */
    if (setting->type == SETTING_UPSTREAMS ? !node : is_unset(node)) {
        if (!setting->default_value && setting->type != SETTING_SECTION)
            return true;
        node = node_new(reader->tree, "the defaults", setting->default_value);
    }

    switch (setting->type) {
    case SETTING_SECTION:
        return read_section(reader, setting->section, node, field);
    case SETTING_UPSTREAMS:
        return read_upstreams(reader, node);
    case SETTING_MORE_UPSTREAMS:
        return true;
    case SETTING_PRELOAD:
        return read_preload(reader, setting->section, node, field);
    case SETTING_ITEMS:
        return read_items(reader, setting, node, field);
    case SETTING_CLAIMS:
        return logins_read_claims(reader, node, field);
    case SETTING_PATHS:
    case SETTING_LIST:
    case SETTING_CHOICES:
        return read_list(reader, setting, node, field);
    default:
        return read_scalar(reader, setting, node, field);
    }
}

static bool read_section(struct config_reader *reader, const struct section *section,
                         struct node *node, void *target)
{
    if (!check_has_keys(reader, section, node))
        return false;
    for (const struct node *member = node->first; member; member = member->next)
        if (!schema_find(section, member->key))
            return suggest_key(section, node, member, reader->err);
    for (const struct setting *setting = section->settings; setting->key; setting++)
        if (!read_setting(reader, setting, node_get(node, setting->key),
                          (char *)target + setting->offset))
            return false;
    return !section->finish || section->finish(reader, node, target);
}

bool reader_run(struct config_reader *reader)
{
    return read_section(reader, &schema_root, reader->tree->root, reader->config);
}
