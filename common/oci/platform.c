#include "common/oci/platform.h"

#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>

#include "common/encoding.h"
#include "common/text.h"

#define PART_MAX_LENGTH 31

static struct platform join(const char *os, const char *architecture, const char *variant)
{
    static const char *const aliases[][2] = {
        { "x86_64", "amd64" }, { "aarch64", "arm64" }, { "i686", "386" }, { "armv7l", "arm" }
    };
    struct platform platform;

    for (size_t i = 0; i < LENGTH(aliases); i++)
        if (text_equal(architecture, aliases[i][0]))
            architecture = aliases[i][1];
    snprintf(platform.text, sizeof platform.text, "%.31s/%.31s%s%.31s", os, architecture,
             variant && *variant ? "/" : "", variant ? variant : "");
    return platform;
}

static bool is_part(const char *text)
{
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789_.-");

    return length > 0 && length <= PART_MAX_LENGTH && !text[length];
}

bool platform_parse(const char *text, struct platform *out, struct error *err)
{
    AUTO(drop_str) char *copy = xstrdup(text);
    char *rest = copy;
    const char *first = strsep(&rest, "/"), *second = strsep(&rest, "/");

    if (!is_part(first) || (second && !is_part(second)) || (rest && !is_part(rest)) ||
        text_equal(text, "linux") || text_equal(text, "windows"))
        return fail(err, ERR_INVALID,
                    "\"%.100s\" is not a platform" FIX "write linux/amd64, linux/arm/v7 or all",
                    text);
    if (text_equal(text, PLATFORM_ALL))
        *out = (struct platform){ PLATFORM_ALL };
    else
        *out = second ? join(first, second, rest) : join("linux", first, NULL);
    return true;
}

struct platform platform_native(void)
{
    struct utsname system = { 0 };

    uname(&system);
    return join("linux", system.machine, NULL);
}

struct platform platform_from_json(const json_t *platform)
{
    const char *os = json_member(platform, "os");
    const char *architecture = json_member(platform, "architecture");

    if (!os || !architecture || !*os || !*architecture)
        return (struct platform){ "" };
    return join(os, architecture, json_member(platform, "variant"));
}

struct platform platform_of(const struct descriptor *entry)
{
    return platform_from_json(json_object_get(entry->json, "platform"));
}

bool platform_is_unknown(const struct platform *platform)
{
    return text_equal(platform->text, "unknown/unknown");
}

void platform_list_add(struct strings *list, const struct descriptor *entry)
{
    struct platform platform = platform_of(entry);

    if (*platform.text && !platform_is_unknown(&platform) && list->count < PLATFORM_MAX_COUNT &&
        !strings_contain(list, platform.text))
        strings_add(list, platform.text);
}

bool platform_matches(const struct platform *wanted, const struct platform *offered)
{
    static const char *const baselines[] = { "/amd64/v1", "/arm64/v8", "/arm/v7" };
    const char *more = text_after(offered->text, wanted->text);
    const char *less = text_after(wanted->text, offered->text);

    if (text_equal(wanted->text, PLATFORM_ALL) || (more && (!*more || *more == '/')))
        return true;

    /* An entry without a variant means its architecture's baseline. */
    for (size_t i = 0; i < LENGTH(baselines) && less; i++)
        if (text_ends_with(wanted->text, baselines[i]) &&
            text_equal(less, strrchr(baselines[i], '/')))
            return true;
    return false;
}
