/* The platforms of an index's entries, as "os/architecture" or "os/architecture/variant".
 *
 * Ownership: plain values. Threads: all are reentrant. */
#pragma once

#include "common/oci/manifest.h"
#include "common/text.h"

#define PLATFORM_ALL "all"
#define PLATFORM_MAX_COUNT 32 /* in one request */

struct platform {
    char text[3 * 32];
};

/* Also takes "all", uname's names for architectures, and an architecture alone for Linux. */
bool platform_parse(const char *text, struct platform *out, struct error *err);
struct platform platform_native(void);

/* The text is empty if the entry names none. */
struct platform platform_of(const struct descriptor *entry);
struct platform platform_from_json(const json_t *platform); /* or an image's config, or NULL */

/* Whether it is unknown/unknown, which BuildKit gives its attestations. */
bool platform_is_unknown(const struct platform *platform);

/* Adds the entry's platform if it is a real one and new, up to PLATFORM_MAX_COUNT. */
void platform_list_add(struct strings *list, const struct descriptor *entry);

/* Without a variant, `wanted` matches every variant, since nodes choose by their own CPU. */
bool platform_matches(const struct platform *wanted, const struct platform *offered);
