/* Uploads, mounts, manifest pushes and deletes. */
#include <inttypes.h>

#include "registry/api/request.h"
#include "registry/api/v2/range.h"
#include "registry/images/adoption.h"
#include "registry/images/import_blob.h"
#include "registry/pull/imported.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/pushed.h"

static const char *owner(const struct request *request)
{
    return request->caller.user ? request->caller.user : "";
}

static void describe_upload(struct request *request)
{
    const char *id = upload_id(request->upload);

    reply_header(request, "Location", "/v2/%s/blobs/uploads/%s", request->path.name, id);
    reply_header(request, "Docker-Upload-UUID", "%s", id);
    /* An empty upload is "0-0" too: docker cannot read "0--1". */
    reply_header(request, "Range", "0-%" PRIu64, MAX(upload_size(request->upload), 1) - 1);
}

static bool reply_created(struct request *request, const char *kind, const struct digest *digest)
{
    struct digest_text name = digest_text(digest);

    reply_header(request, "Location", "/v2/%s/%s/%s", request->path.name, kind, name.text);
    reply_header(request, "Docker-Content-Digest", "%s", name.text);
    return reply_empty(request, MHD_HTTP_CREATED);
}

/* Leaves `out` { 0 } if the parameter is absent. */
static bool digest_param(const struct request *request, const char *name, struct digest *out,
                         struct error *err)
{
    const char *text = request_param(request, name);

    *out = (struct digest){ 0 };
    return !text || digest_parse(text, out, err);
}

struct mount {
    const struct request *request;
    const struct repo *from; /* NULL for any local repository */
};

static bool may_mount_from(const struct repo *holder, const void *arg)
{
    const struct mount *mount = arg;

    return (mount->from ? repo_equal(holder, mount->from) : repo_is_local(holder)) &&
           access_may_see(holder, mount->request);
}

static bool link_blob(const struct request *request, const struct digest *digest)
{
    const char *from = request_param(request, "from");
    AUTO(target_drop) struct target source = { 0 };
    struct mount mount = { request, from && *from ? &source.repo : NULL };
    struct error ignored;

    if (request->is_import)
        return import_blob(request->api->cache, &request->target.repo, digest,
                           request_param(request, "folder"));
    if (mount.from && !route_name(request, from, &source, &ignored))
        return false;
    if (mount.from)
        imported_find(request->api->cache, mount.from, UPSTREAM_BLOB,
                      &(struct reference){ .digest = *digest }, &source.repo);
    /* A bucket cannot be searched for the repositories that have a blob. */
    if (cache_bucket(request->api->cache))
        return mount.from && access_may_see(mount.from, request) &&
               pushed_put_blob(request->api->cache, &request->target.repo, mount.from, digest,
                               &ignored);
    return blob_has_holder(request_store(request), digest, may_mount_from, &mount) &&
           repository_link(request_store(request), &request->target.repo, digest, &ignored);
}

/* If a mount fails for any reason, the client is asked to upload the blob. */
static bool try_mount(const struct request *request, const struct digest *digest)
{
    AUTO(quota_claim_drop)
    struct quota_claim claim =
        quota_claim_new(uploads_quotas(request->api->fleet.uploads), &request->target.repo, NULL);
    struct error ignored;

    if (!quota_claim_content(&claim, digest, SIZE_UNKNOWN, &ignored) || !link_blob(request, digest))
        return false;
    quota_claim_commit(&claim, digest);
    return true;
}

/* A chunked body has no Content-Length, but may still say how long it is. */
static bool expect_body(struct request *request, struct error *err)
{
    const char *range = request_header(request, "Content-Range");
    uint64_t length = request->body_length, from, to;

    if (length == SIZE_UNKNOWN && range && chunk_range_parse(range, &from, &to))
        length = to - from;
    return length == SIZE_UNKNOWN || upload_expect(request->upload, length, err);
}

bool begin_upload(struct request *request, struct error *err)
{
    const char *hint = request_param(request, "digest-algorithm");
    enum digest_algorithm algorithm = hint ? digest_algorithm_named(hint) : DIGEST_SHA256;
    struct digest digest, mount;

    if (!digest_param(request, "digest", &digest, err) ||
        !digest_param(request, "mount", &mount, err))
        return false;
    if (!algorithm)
        return fail(err, ERR_DIGEST, "digest-algorithm must be sha256 or sha512");
    pushed_announce(request->api->cache);
    if (mount.algorithm && try_mount(request, &mount))
        return reply_created(request, "blobs", &mount);
    if (digest.algorithm || mount.algorithm)
        algorithm = digest.algorithm ? digest.algorithm : mount.algorithm;

    request->upload = upload_begin(request->api->fleet.uploads, &request->target.repo,
                                   owner(request), NULL, algorithm, err);
    if (request->upload && digest.algorithm)
        upload_expect_digest(request->upload, &digest);
    if (request->upload && expect_body(request, err))
        return true;
    if (request->upload)
        upload_cancel(request->upload);
    return false;
}

/* Some clients name the digest when they open an upload, and send the bytes later. */
static bool only_opens(const struct request *request, const struct digest *digest)
{
    if (request->method != POST || request->received > 0)
        return false;

    struct digest empty = digest_of(digest->algorithm, "", 0);
    return !digest_equal(digest, &empty);
}

static bool finish_or_report(struct request *request, struct error *err)
{
    struct digest digest;

    if (!digest_param(request, "digest", &digest, err))
        return false;
    if (request->method == PATCH || !digest.algorithm || only_opens(request, &digest)) {
        if (!upload_save(request->upload, err))
            return false;
        describe_upload(request);
        return reply_empty(request, MHD_HTTP_ACCEPTED);
    }
    return upload_finish(request->upload, &digest, err) && reply_created(request, "blobs", &digest);
}

static bool borrow(struct request *request, struct error *err)
{
    request->upload = fleet_borrow_upload(&request->api->fleet, &request->target.repo,
                                          owner(request), request->path.upload, err);
    return request->upload;
}

/* Checks Content-Range, if there is one, against a chunk of `length` that starts at `offset`. */
static bool check_chunk(const struct request *request, uint64_t offset, uint64_t length,
                        struct error *err)
{
    const char *header = request_header(request, "Content-Range");
    uint64_t from, to;

    if (!header)
        return true;
    if (!chunk_range_parse(header, &from, &to))
        return fail(err, ERR_RANGE, "Content-Range must be FIRST-LAST, in bytes and inclusive");
    if (from != offset)
        return fail(err, ERR_RANGE,
                    "the chunk starts at byte %" PRIu64 ", but the upload goes on at byte %" PRIu64,
                    from, offset);
    return length == SIZE_UNKNOWN || length == to - from ||
           fail(err, ERR_RANGE, "Content-Range spans %" PRIu64 " bytes, but the body has %" PRIu64,
                to - from, length);
}

bool begin_chunk(struct request *request, struct error *err)
{
    struct digest digest;

    if (!digest_param(request, "digest", &digest, err) || !borrow(request, err))
        return false;
    if (request->method == PUT && !digest.algorithm)
        return fail(err, ERR_DIGEST, "the closing PUT needs ?digest=sha256:<hex>");
    if (!check_chunk(request, upload_size(request->upload), request->body_length, err)) {
        describe_upload(request);
        return false;
    }
    if (request->method == PUT)
        upload_expect_digest(request->upload, &digest);
    return expect_body(request, err);
}

bool serve_chunk(struct request *request, struct error *err)
{
    /* The length of a chunked body is known only now. */
    if (check_chunk(request, upload_size(request->upload) - request->received, request->received,
                    err))
        return finish_or_report(request, err);
    upload_interrupt(request->upload, true);
    describe_upload(request);
    return false;
}

bool serve_upload_status(struct request *request, struct error *err)
{
    if (!borrow(request, err))
        return false;
    describe_upload(request);
    return reply_empty(request, MHD_HTTP_NO_CONTENT);
}

bool serve_upload_cancel(struct request *request, struct error *err)
{
    if (!borrow(request, err))
        return false;
    upload_cancel(request->upload);
    return reply_empty(request, MHD_HTTP_NO_CONTENT);
}

static bool gather_tags(const struct params *params, struct strings *tags, struct error *err)
{
    for (size_t i = 0; i < params->names.count; i++) {
        if (!text_equal(params->names.items[i], "tag"))
            continue;
        if (!tag_check(params->values.items[i], err))
            return false;
        strings_add(tags, params->values.items[i]);
    }
    return true;
}

bool serve_manifest_put(struct request *request, struct error *err)
{
    AUTO(document_drop) struct document document = { .body = request->body };
    AUTO(target_drop) struct target default_target = { 0 };
    AUTO(strings_drop) struct strings tags = { 0 };
    struct digest subject;
    struct push push = {
        .quotas = uploads_quotas(request->api->fleet.uploads),
        .repo = request->target.repo,
        .reference = request->path.reference,
        .extra_tags = &tags,
        .may_lack_platforms = request->is_import,
        .content_type = request_header(request, "Content-Type"),
        .default_target = route_default_upstream(request, &request->target.repo, &default_target)
                              ? &default_target
                              : NULL,
    };

    request->body = (struct buf){ 0 };
    if (!gather_tags(&request->params, &tags, err) ||
        !push_manifest(request->api->cache, &push, &document, &subject, err))
        return false;
    /* The images of another registry arrive in the order of their names, and not of their ages. */
    if (request->is_import && !repo_is_imported(&push.repo) &&
        !adoption_note(request->api->cache, &push.repo, err))
        return false;
    for (size_t i = 0; i < tags.count; i++)
        reply_header(request, "OCI-Tag", "%s", tags.items[i]);
    if (subject.algorithm)
        reply_header(request, "OCI-Subject", "%s", digest_text(&subject).text);
    return reply_created(request, "manifests", &document.digest);
}

bool serve_delete(struct request *request, struct error *err)
{
    const struct reference *reference = &request->path.reference;
    const struct repo *repo = &request->target.repo;
    struct cache *cache = request->api->cache;

    /* An import needs no delete right, since it takes back only what it has not tagged yet. */
    if (request->is_import && !reference->digest.algorithm)
        return fail(err, ERR_DENIED, "an import deletes no tag" FIX "use stowage rm");
    return (request->path.kind == PATH_BLOB
                ? pushed_delete_blob(cache, repo, &reference->digest, err)
                : images_delete(cache, repo, reference, request->is_import, err)) &&
           reply_empty(request, MHD_HTTP_ACCEPTED);
}
