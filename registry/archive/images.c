#include "registry/archive/images.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "common/oci/attachment.h"
#include "common/oci/image_walk.h"
#include "common/oci/platform.h"
#include "registry/archive/docker_save.h"
#include "registry/archive/layout.h"

/* An attachment may go into several repositories. */
#define MAX_IMAGES (2 * MANIFEST_MAX_CHILDREN)

/* An entry of the archive's index. Its repository is empty while it has no name. */
struct candidate {
    struct archived_image image;
    struct digest subject;
    struct table manifests; /* the digests of its own and those below it */
    bool is_placed;         /* it has no name, and has been added beside another image */
};

struct candidates {
    struct candidate *items;
    size_t count;
};

static void candidates_drop(struct candidates *all)
{
    for (size_t i = 0; i < all->count; i++) {
        strings_drop(&all->items[i].image.platforms);
        table_clear(&all->items[i].manifests, NULL);
    }
    free(all->items);
}

void archived_images_drop(struct archived_images *images)
{
    for (size_t i = 0; i < images->count; i++)
        strings_drop(&images->items[i].platforms);
    drop_mem(&images->items);
    images->count = 0;
}

/* Checking that an image is whole. */

static bool check_part(const struct contents *contents, const struct image_walk *walk,
                       uint64_t *size, struct error *err)
{
    const struct descriptor *part = &walk->part;
    const struct archived_file *file = contents_find_blob(contents, &part->digest);

    if (!file)
        return part->foreign ||
               fail(err, ERR_INCOMPLETE, "the archive lacks %s" FIX "copy or export it again",
                    blob_path_of(&part->digest).text);
    *size += file->size;
    return walk->depth == 0 || file->size == part->size ||
           fail(err, ERR_INVALID, "%s has %" PRIu64 " bytes, but its manifest says %" PRIu64,
                blob_path_of(&part->digest).text, file->size, part->size);
}

static bool check_any_entry(const struct contents *contents, const struct image_walk *walk,
                            struct error *err)
{
    const struct manifest *index = walk->manifest;

    for (size_t i = 0; i < index->child_count; i++)
        if (contents_find_blob(contents, &index->children[i].digest))
            return true;
    return index->child_count == 0 ||
           fail(err, ERR_INCOMPLETE,
                "the archive has none of the platforms of the index %s" FIX "export it again",
                digest_text(&walk->part.digest).text);
}

/* Docker saves the manifest of a platform that it has not pulled, without its config and layers.
 * Its first layers may be there all the same, as those of another platform. */
static bool is_bare_platform(const struct contents *contents, const struct image_walk *walk)
{
    const struct manifest *manifest = walk->manifest;

    return walk->depth > 0 && !manifest->is_index &&
           !contents_find_blob(contents, &manifest->children[0].digest) &&
           !contents_find_blob(contents, &manifest->children[manifest->child_count - 1].digest);
}

static bool enter(struct contents *contents, struct image_walk *walk, struct candidate *candidate,
                  struct error *err)
{
    struct digest_text name = digest_text(&walk->part.digest);
    AUTO(buf_drop) struct buf body = { 0 };

    if (!blob_load(contents->store.get, contents->store.arg, &walk->part.digest, &body, err) ||
        !image_walk_enter(walk, body.data, body.length, err))
        return fail_context(err, "%s", name.text);
    if (is_bare_platform(contents, walk)) {
        contents_forget_blob(contents, &walk->part.digest);
        image_walk_skip_parts(walk);
        return true;
    }
    table_put(&candidate->manifests, name.text, candidate);
    if (walk->depth == 0)
        candidate->subject = walk->manifest->subject;
    platform_list_add(&candidate->image.platforms, &walk->part);
    return true;
}

static bool check_step(struct contents *contents, struct image_walk *walk,
                       struct candidate *candidate, struct error *err)
{
    uint64_t *size = &candidate->image.size;

    if (walk->step == WALK_LEAVE)
        return !walk->manifest->is_index || check_any_entry(contents, walk, err);
    if (walk->step == WALK_BLOB)
        return check_part(contents, walk, size, err);
    if (walk->depth > 0 && !contents_find_blob(contents, &walk->part.digest))
        return true;
    return walk->repeated
               ? check_part(contents, walk, &(uint64_t){ 0 }, err)
               : check_part(contents, walk, size, err) && enter(contents, walk, candidate, err);
}

static bool check_whole(struct contents *contents, struct candidate *candidate, struct error *err)
{
    AUTO(image_walk_drop)
    struct image_walk walk = image_walk_from(&candidate->image.reference.digest);

    while (image_walk_next(&walk))
        if (!check_step(contents, &walk, candidate, err))
            return false;
    return true;
}

/* Names. */

static bool is_named(const struct candidate *candidate)
{
    return *candidate->image.repo.name;
}

static bool read_name(const json_t *annotations, struct archived_image *image, struct error *err)
{
    const char *ref = json_member(annotations, ANNOTATION_REF_NAME);
    const char *name = json_member(annotations, ANNOTATION_ATTACHMENT)
                           ?: json_member(annotations, ANNOTATION_IMAGE_NAME)
                           ?: ref && strpbrk(ref, "/:@") ? ref : NULL;
    struct reference named;

    if (!name)
        return !ref || !*ref || (tag_check(ref, err) && TEXT_COPY(image->reference.tag, ref));
    if (!image_parse(name, &image->repo, &named, err))
        return false;
    TEXT_COPY(image->reference.tag, named.tag);
    return !named.digest.algorithm || digest_equal(&named.digest, &image->reference.digest) ||
           fail(err, ERR_INVALID, "%.400s has another digest than the image", name);
}

static bool read_candidate(struct contents *contents, const json_t *entry, bool is_renamed,
                           struct candidate *out, struct error *err)
{
    struct archived_image *image = &out->image;
    enum attachment_tag kind;

    if (!digest_parse(json_member(entry, "digest") ?: "", &image->reference.digest, err))
        return fail_context(err, "in " LAYOUT_INDEX);
    if (!read_name(json_object_get(entry, "annotations"), image, err) && !is_renamed)
        return fail_wrapped(err, ERR_INVALID,
                            "an image has a wrong name: %s" FIX "or give it one with --name",
                            err->cause);
    if (!check_whole(contents, out, err))
        return is_named(out) && fail_context(err, "%s", repo_text(&image->repo).text);
    image->is_attachment =
        *image->reference.tag
            ? attachment_tag_parse(image->reference.tag, &(struct digest){ 0 }, &kind)
            : out->subject.algorithm;
    return true;
}

/* Whether `image` has the candidate as one of its manifests, or as the subject of it. */
static bool belongs_to(const struct candidate *candidate, const struct candidate *image)
{
    const struct digest *own = &candidate->image.reference.digest;

    return (candidate->subject.algorithm &&
            table_get(&image->manifests, digest_text(&candidate->subject).text)) ||
           (!*candidate->image.reference.tag &&
            !digest_equal(own, &image->image.reference.digest) &&
            table_get(&image->manifests, digest_text(own).text));
}

/* oras also lists an index's platforms, without names. Those are imported with the index. */
static bool is_listed_platform(const struct candidates *all, const struct candidate *candidate)
{
    for (size_t i = 0; !is_named(candidate) && !candidate->subject.algorithm && i < all->count; i++)
        if (belongs_to(candidate, &all->items[i]))
            return true;
    return false;
}

static bool rename_all(struct candidates *all, const char *name, struct error *err)
{
    const struct digest *only = NULL;
    bool several = false, has_tag = strchr(strrchr(name, '/') ?: name, ':');
    struct reference reference;
    struct repo repo;

    if (!image_parse(name, &repo, &reference, err))
        return false;
    for (struct candidate *at = all->items; at < all->items + all->count; at++) {
        at->is_placed = is_listed_platform(all, at);
        if (at->is_placed || at->image.is_attachment)
            continue;
        several |= only && !digest_equal(only, &at->image.reference.digest);
        only = &at->image.reference.digest;
    }
    if (several && has_tag)
        return fail(err, ERR_INVALID,
                    "the archive has several images, which cannot share a tag" FIX
                    "leave the tag out of --name");
    for (struct candidate *at = all->items; at < all->items + all->count; at++) {
        if (at->is_placed)
            continue;
        if (!at->image.is_attachment &&
            (has_tag || (!several && !is_named(at) && !*at->image.reference.tag)))
            TEXT_COPY(at->image.reference.tag, reference.tag);
        at->image.repo = repo;
    }
    return true;
}

/* The result. */

static bool add_image(struct archived_images *out, const struct candidate *candidate,
                      const struct repo *repo, struct error *err)
{
    const struct reference *reference = &candidate->image.reference;

    for (const struct archived_image *at = out->items; at < out->items + out->count; at++) {
        if (!repo_equal(&at->repo, repo) || !text_equal(at->reference.tag, reference->tag))
            continue;
        if (digest_equal(&at->reference.digest, &reference->digest))
            return true;
        if (*reference->tag)
            return fail(err, ERR_INVALID,
                        "two different images are named %s:%s" FIX "put each in its own archive",
                        repo_text(repo).text, reference->tag);
    }
    if (out->count == MAX_IMAGES)
        return fail(err, ERR_TOO_LARGE,
                    "there are more than the limit of %d images and attachments", MAX_IMAGES);

    struct archived_image *image = &out->items[out->count++];
    *image = candidate->image;
    image->repo = *repo;
    image->platforms = (struct strings){ 0 };
    for (size_t i = 0; i < candidate->image.platforms.count; i++)
        strings_add(&image->platforms, candidate->image.platforms.items[i]);
    return true;
}

static const struct candidate *candidate_of(const struct candidates *all,
                                            const struct archived_image *image)
{
    const struct candidate *at = all->items;

    while (!digest_equal(&at->image.reference.digest, &image->reference.digest))
        at++;
    return at;
}

/* A referrer without a name goes into each repository that gets its subject. The list grows as it
 * is read, since a referrer may have referrers. */
static bool add_referrers(struct candidates *all, struct archived_images *out, struct error *err)
{
    for (size_t i = 0; i < out->count; i++) {
        const struct candidate *image = candidate_of(all, &out->items[i]);

        for (struct candidate *at = all->items; at < all->items + all->count; at++) {
            if (is_named(at) || !belongs_to(at, image))
                continue;
            at->is_placed = true;
            if (at->subject.algorithm && !add_image(out, at, &out->items[i].repo, err))
                return false;
        }
    }
    return true;
}

static bool add_all(struct candidates *all, struct archived_images *out, struct error *err)
{
    const struct candidate *end = all->items + all->count;

    out->items = xresize(NULL, MAX_IMAGES, sizeof *out->items);
    for (int attachments = 0; attachments <= 1; attachments++)
        for (const struct candidate *at = all->items; at < end; at++)
            if (is_named(at) && at->image.is_attachment == attachments &&
                !add_image(out, at, &at->image.repo, err))
                return false;
    if (!add_referrers(all, out, err))
        return false;
    for (const struct candidate *at = all->items; at < end; at++)
        if (!is_named(at) && !at->is_placed)
            return fail(err, ERR_INVALID,
                        "the archive does not say which repository %s belongs to" FIX
                        "name one, such as --name registry.example/team/app",
                        *at->image.reference.tag ? at->image.reference.tag
                                                 : digest_text(&at->image.reference.digest).text);
    return out->count > 0 || fail(err, ERR_INVALID, "the archive lists no image");
}

/* Since Docker 25 an archive has both lists, and only the index keeps the images' digests. */
static json_t *list_entries(struct contents *contents, struct error *err)
{
    AUTO(manifest_drop) struct manifest index = { 0 };

    if (contents->index.data &&
        !manifest_parse(contents->index.data, contents->index.length, &index, err)) {
        error_prefix(err, LAYOUT_INDEX);
        return NULL;
    }
    if (index.is_index && (index.child_count > 0 || !contents->docker_manifest.data))
        return json_incref(json_object_get(index.root, "manifests")) ?: json_array();
    if (contents->docker_manifest.data)
        return docker_save_convert(contents, err);
    error_set(err, ERR_INVALID,
              "it has no " LAYOUT_INDEX " or " DOCKER_MANIFEST
              " at its top, so it is cut short or is not an image archive" NOT_AN_ARCHIVE);
    return NULL;
}

bool archived_images_find(struct contents *contents, const char *name, struct archived_images *out,
                          struct error *err)
{
    json_auto_t *entries = list_entries(contents, err);
    AUTO(candidates_drop) struct candidates all = { 0 };

    if (!entries)
        return false;
    all.count = json_array_size(entries);
    all.items = xalloc((all.count + 1) * sizeof *all.items);
    for (size_t i = 0; i < all.count; i++)
        if (!read_candidate(contents, json_array_get(entries, i), name, &all.items[i], err))
            return false;
    return (!name || rename_all(&all, name, err)) && add_all(&all, out, err);
}
