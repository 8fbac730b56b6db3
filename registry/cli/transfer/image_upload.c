#include "registry/cli/transfer/image_upload.h"

#include "common/oci/image_walk.h"

static bool put_blob(struct image_upload *upload, const struct remote *remote,
                     const struct descriptor *part, struct error *err)
{
    AUTO(remote_upload_drop) struct remote_upload blob = { remote, part->digest };

    if (part->foreign && !upload->has(upload->arg, part))
        return true;
    if (!remote_upload_begin(&blob, upload->folder, err))
        return false;

    bool is_linked = !*blob.id;
    if (!is_linked && !upload->get(upload->arg, &part->digest, remote_upload_send, &blob, err))
        return false;
    *(is_linked ? &upload->linked : &upload->copied) += part->size;
    return true;
}

struct upload_plan {
    struct table stored; /* the digests of the manifests that the server has */
    struct buf missing;  /* the others, as struct digest, each after those that it names */
};

static void upload_plan_drop(struct upload_plan *plan)
{
    table_clear(&plan->stored, NULL);
    buf_drop(&plan->missing);
}

static bool enter(struct image_upload *upload, const struct remote *remote, struct image_walk *walk,
                  struct upload_plan *plan, struct error *err)
{
    struct reference reference = { .digest = walk->part.digest };
    AUTO(buf_drop) struct buf body = { 0 };

    if (walk->repeated)
        return true;
    if (walk->depth > 0 && !upload->has(upload->arg, &walk->part)) {
        upload->lacking++;
        return true;
    }
    if (!blob_load(upload->get, upload->arg, &reference.digest, &body, err) ||
        !image_walk_enter(walk, body.data, body.length, err))
        return false;
    if (!remote_resolve(remote, &reference, &(struct digest){ 0 }, err))
        return err->kind == ERR_NOT_FOUND;

    /* An index that the server has may lack a platform that the source has. */
    table_put(&plan->stored, digest_text(&reference.digest).text, plan);
    if (!walk->manifest->is_index)
        image_walk_skip_parts(walk);
    return true;
}

static bool put_blobs(struct image_upload *upload, const struct remote *remote,
                      const struct digest *root, struct upload_plan *plan, struct error *err)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(root);

    while (image_walk_next(&walk)) {
        struct digest_text name = digest_text(&walk.part.digest);

        if (walk.step == WALK_LEAVE) {
            if (walk.depth > 0 && !table_get(&plan->stored, name.text))
                buf_add(&plan->missing, &walk.part.digest, sizeof walk.part.digest);
        } else if (walk.step == WALK_BLOB ? !put_blob(upload, remote, &walk.part, err)
                                          : !enter(upload, remote, &walk, plan, err)) {
            return !digest_equal(root, &walk.part.digest) && fail_context(err, "%s", name.text);
        }
    }
    return true;
}

static bool put_manifest(struct image_upload *upload, const struct remote *remote,
                         const struct reference *reference, struct error *err)
{
    AUTO(buf_drop) struct buf body = { 0 };

    return blob_load(upload->get, upload->arg, &reference->digest, &body, err) &&
           remote_put_manifest(remote, reference, &body, &upload->is_pushed, err);
}

bool image_upload_run(struct image_upload *upload, const struct remote *remote,
                      const struct reference *reference, struct error *err)
{
    AUTO(upload_plan_drop) struct upload_plan plan = { 0 };
    const struct digest *next;
    size_t added = 0;

    if (!put_blobs(upload, remote, &reference->digest, &plan, err))
        return false;
    while ((next = digest_at(&plan.missing, added)) &&
           put_manifest(upload, remote, &(struct reference){ .digest = *next }, err))
        added++;
    if (!next && put_manifest(upload, remote, reference, err))
        return true;
    while (added-- > 0)
        remote_delete_manifest(remote, digest_at(&plan.missing, added));
    return false;
}
