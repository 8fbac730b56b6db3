/* Multipart uploads that can be found and aborted after their server has died. */
#include <stdlib.h>
#include <string.h>

#include "registry/bucket/private.h"

#define RECORD "multipart-"
#define MAX_RECORD_SIZE (8 * KIB)
#define COPY_PART_SIZE (128 * MIB)

/* A server that dies before the record is written leaves a multipart upload without parts. */
bool multipart_begin(struct bucket *bucket, const char *folder, const char *key,
                     struct s3_multipart *out, struct error *err)
{
    AUTO(drop_str) char *id = s3_multipart_begin(bucket->s3, key, err);
    AUTO(drop_str) char *record = id ? xformat("%s\n%s", key, id) : NULL;

    if (!id || !s3_put_text(bucket->s3, unique_key(object_key("%s" RECORD, folder).text).text,
                            record, err))
        return false;
    *out = (struct s3_multipart){ xstrdup(key), TAKE(id) };
    return true;
}

void multipart_drop(struct s3_multipart *multipart)
{
    drop_str(&multipart->key);
    drop_str(&multipart->id);
}

struct multipart_copy {
    struct s3 *s3;
    const struct s3_multipart *multipart;
    const char *from;
    uint64_t size, part_size;
    char **etags;
};

static bool copy_part(void *arg, size_t index, struct error *err)
{
    const struct multipart_copy *copy = arg;
    uint64_t offset = index * copy->part_size;

    copy->etags[index] = s3_multipart_copy(copy->s3, copy->multipart, index + 1, copy->from, offset,
                                           MIN(copy->part_size, copy->size - offset), err);
    return copy->etags[index];
}

bool multipart_copy(struct bucket *bucket, const char *folder, const char *from, const char *to,
                    uint64_t size, struct error *err)
{
    uint64_t part_size = MAX(COPY_PART_SIZE, howmany(size, S3_MAX_PARTS));
    size_t count = howmany(size, part_size);

    if (count <= 1)
        return s3_copy(bucket->s3, from, to, err);

    AUTO(multipart_drop) struct s3_multipart multipart = { 0 };
    AUTO(strings_drop) struct strings etags = { xalloc(count * sizeof(char *)), count };
    struct multipart_copy copy = { bucket->s3, &multipart, from, size, part_size, etags.items };

    return multipart_begin(bucket, folder, to, &multipart, err) &&
           run_parallel(count, copy_part, &copy, err) &&
           s3_multipart_complete(bucket->s3, &multipart, &etags, err);
}

struct folder_deletion {
    struct s3 *s3;
    const struct strings *keys;
};

static bool abort_recorded(struct s3 *s3, const char *key, struct error *err)
{
    AUTO(buf_drop) struct buf record = { 0 };

    if (!s3_get(s3, key, MAX_RECORD_SIZE, S3_PATIENT, &record, err))
        return err->kind == ERR_NOT_FOUND;

    struct s3_multipart multipart = { .id = record.data };
    multipart.key = strsep(&multipart.id, "\n");
    return !multipart.id || s3_multipart_abort(s3, &multipart, err);
}

static bool delete_object(void *arg, size_t index, struct error *err)
{
    const struct folder_deletion *deletion = arg;
    const char *key = deletion->keys->items[index];

    return (!strstr(key, "/" RECORD) || abort_recorded(deletion->s3, key, err)) &&
           s3_delete(deletion->s3, key, err);
}

bool upload_folder_delete(struct bucket *bucket, const char *folder, struct error *err)
{
    AUTO(strings_drop) struct strings keys = { 0 };

    return list_keys(bucket, folder, &keys, err) &&
           run_parallel(keys.count, delete_object, &(struct folder_deletion){ bucket->s3, &keys },
                        err);
}
