#include "registry/cli/transfer/export_plan.h"

#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/oci/attachment.h"
#include "common/oci/image_walk.h"
#include "registry/archive/layout.h"
#include "registry/cli/output.h"

/* One image that was named, with its attachments. */
struct planned_image {
    struct export_plan *plan;
    struct remote *remote;
    struct reference reference;
    struct platform wanted[PLATFORM_MAX_COUNT];
    size_t wanted_count;

    uint64_t size, attachments;
    struct strings platforms, offered;
    json_t *docker_image; /* the one platform that `docker load` gets */
    struct buf subjects;  /* a struct digest for each manifest, to look for its attachments */
    struct table seen;    /* the same as keys */
    struct error warning; /* why an attachment may be missing */
};

static void planned_image_drop(struct planned_image *image)
{
    strings_drop(&image->platforms);
    strings_drop(&image->offered);
    json_decref(image->docker_image);
    buf_drop(&image->subjects);
    table_clear(&image->seen, NULL);
}

void export_plan_drop(struct export_plan *plan)
{
    buf_drop(&plan->files);
    json_decref(plan->entries);
    json_decref(plan->docker_images);
    json_decref(plan->results);
    table_clear(&plan->planned, NULL);
    table_clear(&plan->listed, NULL);
    table_clear(&plan->remotes, free);
}

static void add_file(struct planned_image *image, struct planned_file file)
{
    struct export_plan *plan = image->plan;

    image->size += file.size;
    if (table_put(&plan->planned, digest_text(&file.digest).text, plan))
        return;
    buf_add(&plan->files, &file, sizeof file);
    plan->size += file.size;
}

/* Platforms. */

static bool is_wanted(struct planned_image *image, const struct descriptor *entry)
{
    const char *attested =
        json_member(json_object_get(entry->json, "annotations"), "vnd.docker.reference.digest");
    struct platform platform = platform_of(entry);

    if (attested)
        return table_get(&image->seen, attested);
    for (size_t i = 0; i < image->wanted_count; i++)
        if (platform_matches(&image->wanted[i], &platform))
            return true;
    platform_list_add(&image->offered, entry);
    return !*platform.text;
}

static bool check_platforms(const struct planned_image *image, struct error *err)
{
    for (size_t i = 0; i < image->wanted_count && image->platforms.count + image->offered.count;
         i++) {
        bool found = false;

        for (size_t j = 0; j < image->platforms.count; j++) {
            struct platform platform;

            TEXT_COPY(platform.text, image->platforms.items[j]);
            found |= platform_matches(&image->wanted[i], &platform);
        }
        if (found)
            continue;

        json_auto_t *names = json_strings(&image->platforms),
                    *others = json_strings(&image->offered);
        AUTO(buf_drop) struct buf list = { 0 };

        join_strings(&list, names, "");
        join_strings(&list, others, "");
        return fail(err, ERR_NOT_FOUND,
                    "%s is not available; its index lists %.400s" FIX "choose with --platform",
                    image->wanted[i].text, list.data);
    }
    return true;
}

/* Docker's own format has one platform for each name. This machine's is preferred. */
static void offer_to_docker(struct planned_image *image, const struct image_walk *walk)
{
    struct platform native = platform_native(), platform = platform_of(&walk->part);
    const struct manifest *manifest = walk->manifest;
    json_auto_t *layers = json_array(), *names = json_array();

    if (manifest->is_index || platform_is_unknown(&platform) ||
        !text_matches("*.image.*v1+json", manifest->children[0].media_type) ||
        (image->docker_image && !platform_matches(&native, &platform)))
        return;
    for (size_t i = 1; i < manifest->child_count; i++) {
        if (manifest->children[i].foreign)
            return;
        json_array_append_new(layers,
                              json_string(blob_path_of(&manifest->children[i].digest).text));
    }
    if (*image->reference.tag)
        json_array_append_new(
            names, json_string(image_text(&image->remote->repo, &image->reference).text));
    json_decref(image->docker_image);
    image->docker_image =
        json_pack("{ss sO sO}", "Config", blob_path_of(&manifest->children[0].digest).text,
                  "RepoTags", names, "Layers", layers);
}

/* The index. */

static bool add_entry(struct planned_image *image, const struct reference *reference,
                      const struct manifest *manifest, uint64_t size, bool is_attachment,
                      struct error *err)
{
    struct export_plan *plan = image->plan;
    struct image_text name = image_text(&image->remote->repo, reference);
    json_auto_t *annotations = json_pack(
        "{ss ss*}", is_attachment ? ANNOTATION_ATTACHMENT : ANNOTATION_IMAGE_NAME, name.text,
        ANNOTATION_REF_NAME, is_attachment || !*reference->tag ? NULL : reference->tag);

    if (table_put(&plan->listed, name.text, plan))
        return true;
    if (json_array_size(plan->entries) == MANIFEST_MAX_CHILDREN)
        return fail(err, ERR_TOO_LARGE,
                    "there are more than the limit of %d images and attachments" FIX
                    "export them in parts",
                    MANIFEST_MAX_CHILDREN);
    /* clang-format off */
    json_array_append_new(plan->entries, json_pack("{ss ss sI ss* sO}",
        "mediaType", manifest->media_type,
        "digest", digest_text(&reference->digest).text,
        "size", (json_int_t)size,
        "artifactType", manifest->subject.algorithm ? manifest->artifact_type : NULL,
        "annotations", annotations));
    /* clang-format on */
    image->attachments += is_attachment;
    return true;
}

static size_t count_tag(const json_t *entries, const char *tag)
{
    size_t count = 0;

    for (size_t i = 0; i < json_array_size(entries); i++)
        count +=
            text_equal(tag, json_member(json_object_get(json_array_get(entries, i), "annotations"),
                                        ANNOTATION_REF_NAME));
    return count;
}

/* skopeo and oras find an image by ANNOTATION_REF_NAME, so one that is not unique becomes the whole
 * name. */
char *export_plan_index(const struct export_plan *plan)
{
    json_auto_t *entries = json_deep_copy(plan->entries);

    for (size_t i = 0; i < json_array_size(entries); i++) {
        json_t *annotations = json_object_get(json_array_get(entries, i), "annotations");
        const char *tag = json_member(annotations, ANNOTATION_REF_NAME);

        if (tag && count_tag(plan->entries, tag) > 1)
            json_object_set(annotations, ANNOTATION_REF_NAME,
                            json_object_get(annotations, ANNOTATION_IMAGE_NAME));
    }

    json_auto_t *index = json_pack("{si ss sO}", "schemaVersion", 2, "mediaType", MEDIA_OCI_INDEX,
                                   "manifests", entries);
    return must(json_dumps(index, JSON_COMPACT));
}

/* Walking an image or an attachment. */

static bool enter(struct planned_image *image, struct image_walk *walk,
                  const struct reference *root, bool is_attachment, struct error *err)
{
    struct reference reference = { .digest = walk->part.digest };
    AUTO(buf_drop) struct buf body = { 0 };

    if (walk->repeated || (walk->depth > 0 && !is_attachment && !is_wanted(image, &walk->part)))
        return true;

    /* An imported index may lack platforms. */
    if (!remote_get_manifest(image->remote, &reference, &body, err))
        return walk->depth > 0 && err->kind == ERR_NOT_FOUND && !image->remote->allows_upstream;
    if (!image_walk_enter(walk, body.data, body.length, err))
        return false;
    add_file(image, (struct planned_file){ image->remote, reference.digest, body.length, true });
    if (!table_put(&image->seen, digest_text(&reference.digest).text, image))
        buf_add(&image->subjects, &reference.digest, sizeof reference.digest);
    if (!is_attachment) {
        platform_list_add(&image->platforms, &walk->part);
        offer_to_docker(image, walk);
    }
    return walk->depth > 0 ||
           add_entry(image, root, walk->manifest, body.length, is_attachment, err);
}

static bool add_parts(struct planned_image *image, const struct reference *root, bool is_attachment,
                      struct error *err)
{
    AUTO(image_walk_drop) struct image_walk walk = image_walk_from(&root->digest);

    while (image_walk_next(&walk)) {
        if (walk.step == WALK_MANIFEST && !enter(image, &walk, root, is_attachment, err))
            return false;
        if (walk.step == WALK_BLOB && !walk.part.foreign)
            add_file(image,
                     (struct planned_file){ image->remote, walk.part.digest, walk.part.size });
    }
    return true;
}

/* As for `stowage warm`, an upstream that cannot say what is attached causes only a warning. */
static bool tolerate(struct planned_image *image, const struct error *err)
{
    if (err->kind == ERR_NOT_FOUND)
        return true;
    image->warning = *err;
    return image->remote->allows_upstream && image->plan->client->status != 0;
}

static bool add_attachment(struct planned_image *image, struct reference reference,
                           struct error *err)
{
    return remote_resolve(image->remote, &reference, &reference.digest, err)
               ? add_parts(image, &reference, true, err)
               : tolerate(image, err);
}

static bool add_attachments(struct planned_image *image, struct digest subject, struct error *err)
{
    AUTO(buf_drop) struct buf referrers = { 0 };
    const struct digest *digest;

    for (enum attachment_tag kind = TAG_SIGNATURE; kind < ATTACHMENT_TAG_COUNT; kind++)
        if (!add_attachment(image, attachment_tag(&subject, kind), err))
            return false;
    if (!remote_referrers(image->remote, &subject, MANIFEST_MAX_CHILDREN, &referrers, err) &&
        !tolerate(image, err))
        return false;
    for (size_t i = 0; (digest = digest_at(&referrers, i)); i++)
        if (!table_get(&image->seen, digest_text(digest).text) &&
            !add_attachment(image, (struct reference){ .digest = *digest }, err))
            return false;
    return true;
}

/* Names. */

/* A guess could look a private name up in public. */
static bool check_unambiguous(struct client *client, const char *text, struct error *err)
{
    struct remote pushed = { client };
    char name[NAME_MAX_LENGTH + 1];
    size_t first = strcspn(text, "/");

    if (text[first] && (strcspn(text, ".:") < first || text_after(text, "localhost/")))
        return true;
    text_copy(name, MIN(strcspn(text, ":@") + 1, sizeof name), text);
    if (!repo_make("", name, &pushed.repo, err) || !remote_exists(&pushed, err))
        return client->status != 0;
    return fail(err, ERR_INVALID,
                "a repository of that name was pushed here" FIX
                "write %s/%s for that one, or docker.io/%s for Docker Hub's",
                client->url.authority, text, text);
}

static bool find_image(struct planned_image *image, const char *text, struct error *err)
{
    struct remote *remote = image->remote;
    struct reference *reference = &image->reference;

    *remote = (struct remote){ image->plan->client };
    if (!image_parse(text, &remote->repo, reference, err) ||
        !check_unambiguous(remote->client, text, err))
        return false;
    if (remote_resolve(remote, reference, &reference->digest, err))
        return true;
    if (remote->client->status / 100 != 4)
        return false;
    remote->allows_upstream = true;
    return remote_resolve(remote, reference, &reference->digest, err);
}

static void choose_platforms(struct planned_image *image)
{
    const json_t *names = image->plan->platforms;

    for (; image->wanted_count < json_array_size(names); image->wanted_count++)
        TEXT_COPY(image->wanted[image->wanted_count].text,
                  json_string_value(json_array_get(names, image->wanted_count)));
    if (image->wanted_count == 0)
        image->wanted[image->wanted_count++] =
            image->remote->allows_upstream ? platform_native() : (struct platform){ PLATFORM_ALL };
}

bool export_plan_add(struct export_plan *plan, const char *text, struct error *err)
{
    AUTO(planned_image_drop)
    struct planned_image image = { plan,
                                   table_get_or_add(&plan->remotes, text, sizeof(struct remote)) };
    const struct digest *subject;

    if (!plan->entries) {
        plan->entries = json_array();
        plan->docker_images = json_array();
        plan->results = json_array();
    }
    if (!find_image(&image, text, err))
        return false;
    choose_platforms(&image);
    if (!add_parts(&image, &image.reference, false, err) || !check_platforms(&image, err))
        return false;

    /* The list grows as it is read, since an attachment may be signed too. */
    for (size_t i = 0; !plan->skips_attachments && (subject = digest_at(&image.subjects, i)); i++)
        if (!add_attachments(&image, *subject, err))
            return fail_context(err, "its attachments");
    if (image.docker_image)
        json_array_append(plan->docker_images, image.docker_image);
    /* clang-format off */
    json_array_append_new(plan->results, json_pack("{ss ss sI so sI so*}",
        "image", image_text(&image.remote->repo, &image.reference).text,
        "digest", digest_text(&image.reference.digest).text,
        "size", (json_int_t)image.size,
        "platforms", json_strings(&image.platforms),
        "attachments", (json_int_t)image.attachments,
        "attachments_error", image.warning.kind ? json_text(image.warning.cause) : NULL));
    /* clang-format on */
    return true;
}
