#include "registry/pull/manifest_fetch.h"

#include "common/log.h"

#define SCHEMA1_TYPES "application/vnd.docker.distribution.manifest.v1+"

static bool send_request(struct metadata_fetch *fetch, const char *reference, bool head,
                         struct document *body, struct manifest_head *out, struct error *err)
{
    struct upstream_request request = { .resource = UPSTREAM_MANIFEST,
                                        .reference = reference,
                                        .head = head };
    AUTO(upstream_close)
    struct upstream_stream *stream =
        metadata_fetch_request(fetch, request, body, MANIFEST_MAX_SIZE, err);
    struct error ignored;

    *out = (struct manifest_head){ 0 };
    if (!stream) {
        document_drop(body);
        return false;
    }

    const struct upstream_reply *reply = upstream_reply(stream);
    if (reply->digest)
        digest_parse(reply->digest, &out->digest, &ignored);
    if (!media_type_parse(reply->content_type, out->media_type))
        out->media_type[0] = '\0';
    out->size = reply->total;
    return true;
}

bool manifest_fetch_head(struct metadata_fetch *fetch, struct manifest_head *out, struct error *err)
{
    bool ok = send_request(fetch, reference_text(&fetch->question.reference).text, true,
                           &fetch->document, out, err);

    /* A captive portal answers 200 too, but names no digest. */
    if (!ok || out->digest.algorithm)
        upstream_note_fetch(fetch->session.upstream, FETCH_HEAD, fetch->started, ok ? NULL : err);
    return ok;
}

bool manifest_head_is_complete(const struct manifest_head *head)
{
    const char *type = head->media_type;

    return head->digest.algorithm && head->size > 0 && head->size <= MANIFEST_MAX_SIZE &&
           (text_equal(type, MEDIA_OCI_MANIFEST) || text_equal(type, MEDIA_OCI_INDEX) ||
            text_equal(type, MEDIA_DOCKER_MANIFEST) || text_equal(type, MEDIA_DOCKER_LIST));
}

static bool hashes_to(struct document *document, const struct digest *digest)
{
    document->digest = digest_of(digest->algorithm ? digest->algorithm : DIGEST_SHA256,
                                 document->body.data, document->body.length);
    return digest_equal(&document->digest, digest);
}

/* Supplies a type where the upstream gave none of use. Unless a digest has `verified` for the body,
 * it must be a manifest: a captive portal answers 200 too. */
static bool settle_type(struct metadata_fetch *fetch, struct document *document, bool verified,
                        struct error *err)
{
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    const char *type = document->media_type;

    if (text_after(type, SCHEMA1_TYPES) || (verified && text_after(type, "application/vnd.")))
        return true;

    bool parsed = manifest_parse(document->body.data, document->body.length, &manifest, err);
    if (!parsed && err->kind == ERR_TOO_LARGE)
        return fail_wrapped(err, ERR_UPSTREAM, "%s sent a manifest that is over a limit: %s",
                            fetch->session.repo.host, err->cause);
    if (!parsed && !verified)
        return fail_wrapped(
            err, ERR_UPSTREAM,
            "%s answered with something other than a manifest: %s" FIX
            "look for a proxy or a captive portal on the way, and check the upstream's `url`",
            fetch->session.repo.host, err->cause);
    if (text_after(type, "application/vnd."))
        return true;
    if (!(parsed && media_type_parse(manifest.media_type, document->media_type)) && !*type)
        TEXT_COPY(document->media_type, "application/json");
    return true;
}

/* Sends a GET, unless `head` is that of a reply whose body is in `out` already. */
static bool get(struct metadata_fetch *fetch, const char *reference, struct manifest_head *head,
                struct document *out, struct error *err)
{
    if (!out->body.data && !send_request(fetch, reference, false, out, head, err))
        return false;
    TEXT_COPY(out->media_type, head->media_type);
    return true;
}

static bool fetch_by_digest(struct metadata_fetch *fetch, const struct digest *digest,
                            struct manifest_head head, struct document *out, struct error *err)
{
    if (!get(fetch, digest_text(digest).text, &head, out, err))
        return false;
    if (hashes_to(out, digest))
        return settle_type(fetch, out, true, err);
    error_set(err, ERR_UPSTREAM, "%s sent wrong bytes for manifest %s: they hash to %s",
              fetch->session.repo.host, digest_text(digest).text, digest_text(&out->digest).text);
    log_event(LOG_WARN, "upstream failed", LOG_STR("upstream", fetch->session.repo.host),
              LOG_ERR(err));
    return false;
}

static bool fetch_by_tag(struct metadata_fetch *fetch, struct manifest_head head, struct error *err)
{
    AUTO(document_drop) struct document second = { 0 };
    struct document *document = &fetch->document;

    if (!get(fetch, fetch->question.reference.tag, &head, document, err))
        return false;

    /* The digest of a signed schema 1 manifest leaves out the signatures. */
    bool verified = hashes_to(document, &head.digest);
    if (verified || !head.digest.algorithm || text_after(document->media_type, SCHEMA1_TYPES))
        return settle_type(fetch, document, verified, err);

    /* Either the body or the header is wrong. If the upstream knows no such digest, the header. */
    if (!fetch_by_digest(fetch, &head.digest, head, &second, err))
        return err->kind == ERR_NOT_FOUND && settle_type(fetch, document, false, err);
    document_drop(document);
    *document = second;
    second = (struct document){ 0 };
    return true;
}

bool manifest_fetch(struct metadata_fetch *fetch, const struct manifest_head *head,
                    struct error *err)
{
    const struct digest *digest = &fetch->question.reference.digest;
    bool ok = digest->algorithm ? fetch_by_digest(fetch, digest, *head, &fetch->document, err)
                                : fetch_by_tag(fetch, *head, err);

    upstream_note_fetch(fetch->session.upstream, FETCH_MANIFEST, fetch->started, ok ? NULL : err);
    return ok;
}
