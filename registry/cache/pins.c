#include "registry/cache/pins.h"

#include <stdio.h>
#include <string.h>

/* The prefixes are part of the index format. No tag or digest has a slash, and the longest prefix
 * leaves room for the longest tag. */
static const struct {
    const char *prefix, *how_to_release;
} owners[PIN_OWNER_COUNT] = {
    [PIN_OPERATOR] = { "", "it is pinned; run stowage unpin first" },
    [PIN_PRELOAD] = { "config/", "it is pinned by `preload` in the config; remove it there" },
    [PIN_PODS] = { "pods/", "it is pinned while a pod uses it (kubernetes.keep_pod_images)" },
};

struct digest_text pin_name(enum pin_owner owner, const struct reference *reference)
{
    struct digest_text name;

    /* A prefix cuts the last digits off a SHA-512 digest, which stays unique without them. */
    snprintf(name.text, sizeof name.text, "%s%s", owners[owner].prefix,
             reference_text(reference).text);
    return name;
}

enum pin_owner pin_owner_of(const struct stored_pin *pin)
{
    for (enum pin_owner owner = PIN_PRELOAD; owner < PIN_OWNER_COUNT; owner++)
        if (text_after(pin->name.text, owners[owner].prefix))
            return owner;
    return PIN_OPERATOR;
}

const char *pin_reference(const struct stored_pin *pin)
{
    return pin->name.text + strlen(owners[pin_owner_of(pin)].prefix);
}

bool pins_find_tag(struct store *store, const struct repo *repo, const char *tag,
                   struct digest *manifest)
{
    struct reference reference = { 0 };

    TEXT_COPY(reference.tag, tag);
    for (enum pin_owner owner = PIN_OPERATOR; owner < PIN_OWNER_COUNT; owner++)
        if (repository_pinned(store, repo, pin_name(owner, &reference).text, manifest))
            return true;
    return false;
}

static bool pin_matches(const struct stored_pin *pin, const struct reference *reference)
{
    return reference->digest.algorithm ? digest_equal(&pin->manifest, &reference->digest)
                                       : text_equal(pin_reference(pin), reference->tag);
}

bool pins_check_unpinned(struct store *store, const struct repo *repo,
                         const struct reference *reference, struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    size_t count;

    if (!inventory_pins(store, repo, &pins, &count, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (pin_matches(&pins[i], reference))
            return fail(err, ERR_IN_USE, "%s", owners[pin_owner_of(&pins[i])].how_to_release);
    return true;
}

bool pins_release(struct store *store, const struct repo *repo, const struct reference *reference,
                  struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    bool released = false;
    size_t count;

    if (!inventory_pins(store, repo, &pins, &count, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (pin_owner_of(&pins[i]) != PIN_OPERATOR || !pin_matches(&pins[i], reference))
            continue;
        if (!repository_unpin(store, repo, pins[i].name.text, err))
            return false;
        released = true;
    }
    return released || (pins_check_unpinned(store, repo, reference, err) &&
                        fail(err, ERR_NOT_FOUND, "it is not pinned; stowage ls shows what is"));
}
