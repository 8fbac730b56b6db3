#include "registry/images/lists/workload.h"

#include <string.h>

#include "common/encoding.h"
#include "common/oci/reference.h"
#include "common/text.h"

struct workload_search {
    workload_visitor *visit;
    void *arg;
};

static bool is_one_of(const char *key, const char *const *keys)
{
    while (*keys && !text_equal(key, *keys))
        keys++;
    return *keys;
}

/* Outside a container, `image` may be a logo's path, a disk's URL, or a part of a name whose
 * registry and version are in other fields. */
static bool is_full_name(const char *text)
{
    const char *slash = strrchr(text, '/');
    struct reference reference;
    struct error ignored;
    struct repo repo;

    return slash && strchr(slash, ':') && image_parse(text, &repo, &reference, &ignored);
}

/* `parent` is the key that `value`, or the array that holds it, is under. */
static const char *image_of(const json_t *value, const char *parent)
{
    /* The last three are Tekton's and Argo's. */
    static const char *const containers[] = { "containers", "initContainers", "ephemeralContainers",
                                              "steps",      "sidecars",       "container",
                                              NULL };
    const char *image = json_member(value, "image");

    if (text_equal(parent, "volumes"))
        return json_member(json_object_get(value, "image"), "reference");
    if (is_one_of(parent, containers))
        return json_is_null(json_object_get(value, "image")) ? "" : image;
    return image && is_full_name(image) ? image : NULL;
}

static bool search_value(const struct workload_search *search, json_t *value, const char *parent)
{
    /* These hold the users' own text, reports of what ran, or examples. */
    static const char *const skipped[] = { "metadata",        "status",      "data",
                                           "stringData",      "binaryData",  "matchLabels",
                                           "openAPIV3Schema", "annotations", NULL };
    const char *image = image_of(value, parent), *key;
    json_t *member;

    if (image && !search->visit(search->arg, image))
        return false;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!search_value(search, json_array_get(value, i), parent))
            return false;
    json_object_foreach (value, key, member) {
        if (!is_one_of(key, skipped) && !search_value(search, member, key))
            return false;
    }
    return true;
}

bool workload_images(json_t *object, workload_visitor *visit, void *arg)
{
    return search_value(&(struct workload_search){ visit, arg }, object, "");
}
