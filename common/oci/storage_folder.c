#include "common/oci/storage_folder.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *storage_folder_find(const char *path)
{
    static const char *const below[] = { "docker/registry/v2", "registry/v2", "v2", "." };

    for (size_t i = 0; i < LENGTH(below); i++) {
        AUTO(drop_str) char *folder = xformat("%s/%s", path, below[i]);
        AUTO(drop_str) char *repositories = xformat("%s/repositories/", folder);

        if (access(repositories, F_OK) == 0)
            return realpath(folder, NULL);
    }
    return NULL;
}

char *storage_folder_blob(const char *folder, const struct digest *digest)
{
    struct digest_text name = digest_text(digest);
    const char *hex = strchr(name.text, ':') + 1;

    return xformat("%s/blobs/%s/%.2s/%s/data", folder, digest_algorithm_name(digest->algorithm),
                   hex, hex);
}
