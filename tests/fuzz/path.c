/* A request's path and query. What is accepted is safe in a header, and has one spelling. */
#include "registry/api/path.h"

#include "common/params.h"
#include "tests/fuzz/fuzz.h"

static void check_path(const char *text)
{
    static const char *const routes[] = {
        [PATH_MANIFEST] = "manifests", [PATH_BLOB] = "blobs", [PATH_REFERRERS] = "referrers"
    };
    struct error err = { 0 };
    struct path path, again;

    if (!explained(path_parse(text, &path, &err), &err) || path.kind < PATH_MANIFEST)
        return;
    assert(*path.name && is_plain(path.name, "%?#\\\"") && !strcasestr(text, "%2f"));
    assert(!strstr(path.name, "..") && !strstr(path.name, "//") && *path.name != '/');
    if (!routes[path.kind])
        return;

    AUTO(drop_str)
    char *spelled =
        xformat("/v2/%s/%s/%s", path.name, routes[path.kind], reference_text(&path.reference).text);
    assert(path_parse(spelled, &again, &err) && again.kind == path.kind);
    assert(text_equal(again.name, path.name));
    assert(digest_equal(&again.reference.digest, &path.reference.digest));
}

static void check_params(const char *text, bool is_form)
{
    AUTO(params_drop) struct params params = { 0 }, again = { 0 };
    struct error err = { 0 };

    if (!explained(params_parse(text, is_form, &params, &err), &err))
        return;
    assert(params.names.count == params.values.count && params.names.count <= MAX_PARAMS);

    AUTO(drop_str) char *encoded = params_encode(&params, NULL);
    assert(!encoded == !params.names.count);
    if (!encoded)
        return;
    assert(is_plain(encoded, "#?+") && params_parse(encoded, !is_form, &again, &err));
    assert(strings_equal(&params.names, &again.names));
    assert(strings_equal(&params.values, &again.values));
}

void fuzz(char *input, UNUSED size_t length)
{
    check_path(strsep(&input, "?"));
    if (!input)
        return;
    check_params(input, false);
    check_params(input, true);
}
