#include "registry/derive/split_config.h"

#include <string.h>

#include "common/encoding.h"
#include "common/text.h"

/* BuildKit's inline cache, which refers to layers by position. */
#define INLINE_CACHE "moby.buildkit.cache.v0"

static json_t *diff_ids_of(const json_t *root)
{
    return json_object_get(json_object_get(root, "rootfs"), "diff_ids");
}

static bool names_a_layer(const char *text, const json_t *diff_ids)
{
    const json_t *diff_id;
    size_t i;

    json_array_foreach (diff_ids, i, diff_id)
        if (text && json_is_string(diff_id) && strstr(text, json_string_value(diff_id)))
            return true;
    return false;
}

bool split_config_applies(const struct buf *config)
{
    /* Go merges the values of a repeated key, which writing the config again would lose. */
    json_auto_t *root = json_decode(config->data, config->length, JSON_REJECT_DUPLICATES, NULL);
    json_t *labels = json_object_get(json_object_get(root, "config"), "Labels"), *value;
    const char *key;

    json_object_foreach (labels, key, value)
        if (names_a_layer(json_string_value(value), diff_ids_of(root)))
            return false;
    return text_equal(json_member(root, "os"), "linux");
}

static json_t *diff_ids_with_parts(const json_t *old, const struct derived_split *splits,
                                   size_t count)
{
    json_t *list = must(json_array());

    for (size_t i = 0; i < count; i++) {
        if (!splits[i].count)
            json_array_append(list, json_array_get(old, i));
        for (size_t part = 0; part < splits[i].count; part++)
            json_array_append_new(list,
                                  json_text(digest_text(&splits[i].parts[part].diff_id).text));
    }
    return list;
}

/* Each step that is not marked as empty stands for one layer, so each added part needs a step. */
static json_t *history_with_parts(const json_t *old, const struct derived_split *splits,
                                  size_t count)
{
    json_t *list = must(json_array()), *step;
    size_t i, layer = 0;

    json_array_foreach (old, i, step) {
        json_array_append(list, step);
        if (layer == count || json_is_true(json_object_get(step, "empty_layer")))
            continue;
        for (size_t part = 2; part <= splits[layer].count; part++) {
            AUTO(drop_str)
            char *text =
                xformat("stowage split_layers: part %zu of %zu", part, splits[layer].count);

            json_array_append_new(
                list, must(json_pack("{sO* ss}", "created", json_object_get(step, "created"),
                                     "created_by", text)));
        }
        layer++;
    }
    return list;
}

void split_config_write(const struct buf *config, const struct derived_split *splits, size_t count,
                        struct buf *out)
{
    json_auto_t *root = must(json_decode(config->data, config->length, 0, NULL));
    const json_t *history = json_object_get(root, "history");

    json_object_set_new(json_object_get(root, "rootfs"), "diff_ids",
                        diff_ids_with_parts(diff_ids_of(root), splits, count));
    if (json_is_array(history))
        json_object_set_new(root, "history", history_with_parts(history, splits, count));
    json_object_del(root, INLINE_CACHE);

    /* Not sorted: Go ignores the case of keys, so their order can matter. */
    AUTO(drop_str) char *text = must(json_dumps(root, JSON_COMPACT));
    buf_add_str(out, text);
}
