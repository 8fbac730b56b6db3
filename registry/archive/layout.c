#include "registry/archive/layout.h"

#include <string.h>

#include "common/text.h"

struct layout_path blob_path_of(const struct digest *digest)
{
    struct layout_path path;

    stpcpy(stpcpy(path.text, "blobs/"), digest_text(digest).text);
    *strchr(path.text, ':') = '/';
    return path;
}

bool blob_path_parse(const char *path, struct digest *out)
{
    struct digest_text name;

    if (!TEXT_COPY(name.text, text_after(path, "blobs/") ?: ""))
        return false;

    char *slash = strchr(name.text, '/');
    if (slash)
        *slash = ':';
    return slash && digest_parse(name.text, out, &(struct error){ 0 });
}
