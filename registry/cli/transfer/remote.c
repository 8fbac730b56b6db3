#include "registry/cli/transfer/remote.h"

#include <string.h>

#include "common/encoding.h"
#include "common/oci/manifest.h"

#define ACCEPT_MANIFESTS                                                      \
    "Accept: " MEDIA_OCI_INDEX ", " MEDIA_OCI_MANIFEST ", " MEDIA_DOCKER_LIST \
    ", " MEDIA_DOCKER_MANIFEST

#define TEMPORARY_HOST "import.invalid"

struct call {
    const char *method;
    const char *route, *name; /* what follows the repository in the path */
    struct {
        const char *name, *value; /* it is left out if the value is NULL */
    } params[2];
    const struct http_upload *upload;
};

static void add_param(struct buf *path, const char *name, const char *value)
{
    if (!value)
        return;
    buf_printf(path, "%c%s=", strchr(path->data, '?') ? '&' : '?', name);
    percent_encode(path, value);
}

static struct http_stream *send_call(const struct remote *remote, struct call call,
                                     struct error *err)
{
    AUTO(buf_drop) struct buf path = { 0 };

    buf_printf(&path, "/v2/%s/%s/%s", remote->repo.name, call.route, call.name);
    add_param(&path, "ns", repo_is_local(&remote->repo) ? NULL : remote->repo.host);
    add_param(&path, "import", remote->allows_upstream ? NULL : "1");
    for (size_t i = 0; i < LENGTH(call.params); i++)
        add_param(&path, call.params[i].name, call.params[i].value);

    struct client_request request = { call.method, path.data, ACCEPT_MANIFESTS,
                                      .upload = call.upload };
    return client_send(remote->client, &request, err);
}

static bool make_call(const struct remote *remote, struct call call, struct error *err)
{
    AUTO(http_close) struct http_stream *reply = send_call(remote, call, err);

    return reply;
}

static bool read_reply(const struct remote *remote, struct http_stream *reply, struct buf *out,
                       struct error *err)
{
    return reply &&
           http_read_all(reply, MANIFEST_MAX_SIZE, client_deadline(remote->client), out, err);
}

bool remote_exists(const struct remote *remote, struct error *err)
{
    return make_call(remote, (struct call){ "GET", "tags", "list", { { "n", "1" } } }, err);
}

/* A GET, because the reply to a HEAD could not say why it failed. */
bool remote_resolve(const struct remote *remote, const struct reference *reference,
                    struct digest *out, struct error *err)
{
    AUTO(buf_drop) struct buf body = { 0 };
    struct reference found = *reference;
    bool ok = remote_get_manifest(remote, &found, &body, err);

    *out = found.digest;
    return ok;
}

bool remote_get_manifest(const struct remote *remote, struct reference *reference, struct buf *out,
                         struct error *err)
{
    struct digest_text name = reference_text(reference);
    AUTO(http_close)
    struct http_stream *reply =
        send_call(remote, (struct call){ "GET", "manifests", name.text }, err);

    if (!read_reply(remote, reply, out, err) ||
        (!reference->digest.algorithm &&
         !digest_parse(http_header(reply, "Docker-Content-Digest") ?: "", &reference->digest, err)))
        return false;

    struct digest actual = digest_of(reference->digest.algorithm, out->data, out->length);
    return check_same_digest(&actual, &reference->digest, err);
}

struct reply_reader {
    struct client *client;
    struct http_stream *reply;
};

static ssize_t read_blob(void *arg, void *bytes, size_t size, struct error *err)
{
    struct reply_reader *reader = arg;
    struct deadline deadline = client_deadline(reader->client);

    /* http_read notices a stop only when it has to wait. */
    return deadline_check(deadline, "the server", err)
               ? http_read(reader->reply, bytes, size, deadline, err)
               : -1;
}

bool remote_get_blob(void *arg, const struct digest *digest, source_consumer *consume,
                     void *consumer_arg, struct error *err)
{
    const struct remote *remote = arg;
    struct digest_text name = digest_text(digest);
    AUTO(http_close)
    struct http_stream *reply = send_call(remote, (struct call){ "GET", "blobs", name.text }, err);
    struct reply_reader reader = { remote->client, reply };

    return reply && consume((struct byte_source){ read_blob, &reader, http_length(reply) },
                            consumer_arg, err);
}

bool remote_referrers(const struct remote *remote, const struct digest *subject, size_t limit,
                      struct buf *out, struct error *err)
{
    struct digest_text name = digest_text(subject), last = { "" };

    for (size_t count = 0;;) {
        struct call call = {
            "GET", "referrers", name.text, { { "last", count ? last.text : NULL } }
        };
        AUTO(http_close) struct http_stream *reply = send_call(remote, call, err);
        AUTO(manifest_drop) struct manifest page = { 0 };
        AUTO(buf_drop) struct buf body = { 0 };

        if (!read_reply(remote, reply, &body, err) ||
            !manifest_parse(body.data, body.length, &page, err))
            return false;
        for (size_t i = 0; i < page.child_count; i++) {
            if (++count > limit)
                return fail(err, ERR_TOO_LARGE, "%s has more than the limit of %zu referrers",
                            name.text, limit);
            buf_add(out, &page.children[i].digest, sizeof(struct digest));
            last = digest_text(&page.children[i].digest);
        }
        if (http_header(reply, "Warning"))
            return fail(err, ERR_UPSTREAM, "%s did not give a list of referrers",
                        remote->repo.host);
        if (!http_header(reply, "Link") || page.child_count == 0)
            return true;
    }
}

struct remote remote_temporary(struct client *client)
{
    struct remote remote = { client, { TEMPORARY_HOST } };
    uint8_t id[8];

    random_bytes(id, sizeof id);
    hex_encode(remote.repo.name, id, sizeof id);
    return remote;
}

bool remote_check_changes(struct client *client, struct error *err)
{
    struct remote remote = remote_temporary(client);
    AUTO(remote_upload_drop) struct remote_upload upload = { &remote };

    return remote_upload_begin(&upload, NULL, err);
}

bool remote_upload_begin(struct remote_upload *upload, const char *folder, struct error *err)
{
    struct digest_text name =
        upload->digest.algorithm ? digest_text(&upload->digest) : (struct digest_text){ "" };
    struct call call = { "POST",
                         "blobs",
                         "uploads/",
                         { { "mount", *name.text ? name.text : NULL }, { "folder", folder } },
                         &(struct http_upload){ "" } };
    AUTO(http_close) struct http_stream *reply = send_call(upload->remote, call, err);

    if (!reply || http_status(reply) == 201)
        return reply;
    TEXT_COPY(upload->id, http_header(reply, "Docker-Upload-UUID") ?: "");
    return *upload->id || fail(err, ERR_UPSTREAM, "the server did not open an upload");
}

struct body_reader {
    struct byte_source source;
    struct hasher *hasher; /* or NULL */
    struct error err;
};

static ssize_t read_body(void *arg, void *bytes, size_t size)
{
    struct body_reader *reader = arg;
    ssize_t count = reader->source.read(reader->source.arg, bytes, size, &reader->err);

    if (count == 0)
        error_set(&reader->err, ERR_INVALID, "it is cut short" FIX "copy it again");
    if (count > 0 && reader->hasher)
        hasher_add(reader->hasher, bytes, (size_t)count);
    return count;
}

static bool call_upload(const struct remote_upload *upload, const char *method,
                        const struct http_upload *body, struct error *err)
{
    struct digest_text name = { "" };

    if (text_equal(method, "PUT"))
        name = digest_text(&upload->digest);
    return make_call(upload->remote,
                     (struct call){ method,
                                    "blobs/uploads",
                                    upload->id,
                                    { { "digest", *name.text ? name.text : NULL } },
                                    body },
                     err);
}

/* The server checks the bytes against the digest, so they are hashed here only to learn it. */
bool remote_upload_send(struct byte_source source, void *arg, struct error *err)
{
    struct remote_upload *upload = arg;
    AUTO(hasher_drop)
    struct hasher *hasher = upload->digest.algorithm ? NULL : hasher_new(DIGEST_SHA256);
    struct body_reader reader = { source, hasher };
    struct http_upload body = { .length = source.size, .read = read_body, .arg = &reader };

    if (!call_upload(upload, hasher ? "PATCH" : "PUT", &body, err)) {
        if (reader.err.kind)
            *err = reader.err;
        else if (err->kind == ERR_INVALID)
            error_wrap(err, ERR_DIGEST, "the file is damaged: %s" FIX "copy it again", err->cause);
        return false;
    }
    if (hasher) {
        upload->digest = hasher_result(hasher);
        if (!call_upload(upload, "PUT", &(struct http_upload){ "" }, err))
            return false;
    }
    *upload->id = '\0';
    return true;
}

void remote_upload_drop(struct remote_upload *upload)
{
    if (*upload->id)
        call_upload(upload, "DELETE", NULL, &(struct error){ 0 });
    *upload->id = '\0';
}

/* By digest, because under a tag the server would choose the algorithm. */
bool remote_put_manifest(const struct remote *remote, const struct reference *reference,
                         const struct buf *body, bool *is_pushed, struct error *err)
{
    struct digest_text name = digest_text(&reference->digest);
    struct call call = { "PUT",
                         "manifests",
                         name.text,
                         { { "tag", *reference->tag ? reference->tag : NULL } },
                         &(struct http_upload){ body->data, .length = body->length } };
    AUTO(http_close) struct http_stream *reply = send_call(remote, call, err);

    *is_pushed = reply && !http_header(reply, "OCI-Namespace");
    return reply;
}

static void delete_content(const struct remote *remote, const char *route,
                           const struct digest *digest)
{
    struct digest_text name = digest_text(digest);

    make_call(remote, (struct call){ "DELETE", route, name.text }, &(struct error){ 0 });
}

void remote_delete_blob(const struct remote *remote, const struct digest *digest)
{
    delete_content(remote, "blobs", digest);
}

void remote_delete_manifest(const struct remote *remote, const struct digest *digest)
{
    delete_content(remote, "manifests", digest);
}
