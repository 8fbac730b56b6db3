#include "registry/pull/pins.h"

#include <stdio.h>
#include <string.h>

#include "common/log.h"

#define REPOSITORY_BATCH 256

/* The prefixes are part of the index format. No tag or digest has a slash, and the longest prefix
 * leaves room for the longest tag. */
static const struct {
    const char *name, *prefix, *how_to_release;
} owners[PIN_OWNER_COUNT] = {
    [PIN_OPERATOR] = { "operator", "", "it is pinned; run stowage unpin first" },
    [PIN_PRELOAD] = { "preload", "config/",
                      "it is pinned by `preload` in the config; remove it there" },
    [PIN_PODS] = { "pods", "pods/",
                   "it is pinned while a pod uses it (kubernetes.keep_pod_images)" },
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
    return released ||
           (pins_check_unpinned(store, repo, reference, err) &&
            fail(err, ERR_NOT_FOUND, "it is not pinned" FIX "stowage ls shows what is"));
}

struct pin_key pin_key(const struct repo *repo, const char *name)
{
    struct pin_key key;

    snprintf(key.text, sizeof key.text, "%s %s", repo_text(repo).text, name);
    return key;
}

/* `listed` is "host/name", as repository_list gives it. */
static bool release_in_repository(struct store *store, const char *listed, enum pin_owner owner,
                                  const struct table *wanted, struct error *err)
{
    AUTO(drop_mem) struct stored_pin *pins = NULL;
    size_t host_length = strcspn(listed, "/"), count;
    struct repo repo = { 0 };

    text_copy(repo.host, host_length + 1, listed);
    TEXT_COPY(repo.name, listed + host_length + 1);
    if (!inventory_pins(store, &repo, &pins, &count, err))
        return false;
    for (const struct stored_pin *pin = pins; pin < pins + count; pin++) {
        if (pin_owner_of(pin) != owner || table_get(wanted, pin_key(&repo, pin->name.text).text))
            continue;
        if (!repository_unpin(store, &repo, pin->name.text, err))
            return false;
        log_event(LOG_INFO, "pin released", LOG_STR("repository", listed),
                  LOG_STR("reference", pin_reference(pin)), LOG_STR("owner", owners[owner].name));
    }
    return true;
}

bool pins_release_others(struct store *store, enum pin_owner owner, const struct table *wanted,
                         struct error *err)
{
    AUTO(drop_str) char *last = NULL;

    for (;;) {
        AUTO(strings_drop) struct strings names = { 0 };

        if (!repository_list(store, NULL, last, REPOSITORY_BATCH, &names, err))
            return false;
        for (size_t i = 0; i < names.count; i++)
            if (!release_in_repository(store, names.items[i], owner, wanted, err))
                return false;
        if (names.count < REPOSITORY_BATCH)
            return true;
        drop_str(&last);
        last = xstrdup(names.items[names.count - 1]);
    }
}
