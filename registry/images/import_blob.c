#include "registry/images/import_blob.h"

#include "common/log.h"
#include "common/oci/storage_folder.h"
#include "registry/pull/pushed.h"
#include "storage/blob_writer.h"

bool import_blob(struct cache *cache, const struct repo *repo, const struct digest *digest,
                 const char *folder)
{
    struct error err;

    if (cache_bucket(cache))
        return bucket_link_blob(cache_bucket(cache), repo, digest, &err);
    if (repository_link(cache_store(cache), repo, digest, &err))
        return true;
    if (!folder)
        return false;

    /* The caller chooses only the folder, and gets only a file whose digest it knows. */
    AUTO(drop_str) char *path = storage_folder_blob(folder, digest);
    if (blob_adopt(cache_store(cache), repo, digest, path, &err))
        return true;
    log_event(LOG_INFO, "an imported file cannot be linked", LOG_ERR(&err));
    return false;
}
