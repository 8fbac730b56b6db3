#include <string.h>

#include "registry/activity/activity.h"
#include "registry/api/request.h"
#include "registry/client/address.h"
#include "registry/pull/manifest_notes.h"

const char *request_node(const struct request *request)
{
    const char *list = request_header(request, "X-Forwarded-For");
    const char *comma = list ? strrchr(list, ',') : NULL, *last = comma ? comma + 1 : list;
    const char *direct = net_conn_peer(request->conn)->text;
    struct address address;

    /* A proxy in front of this server has a private address. */
    if (!last || (address_parse(direct, &address) && address_is_public(&address)))
        return direct;
    last += strspn(last, " \t");
    return address_parse(last, &address) ? last : direct;
}

void pull_log_begin_blob(struct request *request)
{
    const char *range = request_header(request, "Range");
    struct pull_request blob = { request_node(request), &request->target.repo,
                                 &request->path.reference };

    if (request->is_import)
        return;
    request->transfer =
        activity_begin_transfer(request->api->fleet.activity, &blob, &request->meter,
                                range && !text_after(range, "bytes=0-"));
}

/* A client that has no right to the repository must not be able to add to its records. */
static bool was_admitted(const struct request *request)
{
    const struct target *target = &request->target;

    if (target->upstream)
        return request->asked_upstream;
    return *target->repo.name && repo_is_local(&target->repo) &&
           request->status != MHD_HTTP_UNAUTHORIZED && request->status != MHD_HTTP_FORBIDDEN;
}

/* Whether clients ask this in the normal course of things, and go on whatever the answer. */
static bool is_probe(const struct request *request)
{
    struct digest subject;

    if (request->is_import ||
        (request->status == MHD_HTTP_UNAUTHORIZED && !request->has_credentials))
        return true;
    if (request->path.kind == PATH_BLOB)
        return request->method == HEAD || request->error.kind == ERR_RANGE;
    return parse_attached_tag(request->path.reference.tag, &subject) ||
           (request->error.kind == ERR_NOT_FOUND && !request->target.upstream &&
            route_is_check_before_push(request));
}

static enum blame blame_for(const struct request *request)
{
    const struct error *error = &request->error;
    struct upstream_health health;

    if (request->status == MHD_HTTP_NOT_FOUND && error->upstream_status == MHD_HTTP_NOT_FOUND)
        return BLAME_REQUEST;
    switch (error->kind) {
    case ERR_UPSTREAM:
    case ERR_MISCONFIGURED:
    case ERR_TIMEOUT:
    case ERR_LOOP:
    case ERR_RATE_LIMITED:
        return request->target.upstream ? BLAME_UPSTREAM : BLAME_SERVER;
    case ERR_BUSY:
    case ERR_UNAVAILABLE:
    case ERR_NO_SPACE:
    case ERR_IO:
        return BLAME_SERVER;
    default:
        break;
    }
    /* A block page, or a refusal of the server's own login, reaches the client as a 403 or 404. */
    if (!request->target.upstream)
        return BLAME_REQUEST;
    upstream_health(request->target.upstream, &health);
    return upstream_health_is_good(&health) ? BLAME_REQUEST : BLAME_UPSTREAM;
}

static const char *usual_fix(const struct failure_record *failure)
{
    if (failure->error.kind == ERR_NOT_FOUND && failure->blame == BLAME_REQUEST)
        return "check the image's name and tag";
    if (failure->error.kind == ERR_RATE_LIMITED)
        return "give the upstream a login, or raise its `tag_ttl`";
    return "`stowage doctor` with this image checks each step of the pull";
}

static void note_failure(const struct request *request, struct digest_text reference)
{
    /* This is on the heap because on the stack it would raise every thread's resident memory. */
    AUTO(drop_mem) struct failure_record *failure = xalloc(sizeof *failure);

    TEXT_COPY(failure->node.text, request_node(request));
    failure->repo = request->target.repo;
    failure->reference = reference;
    failure->error = request->error;
    failure->blame = blame_for(request);
    if (!*failure->error.fix)
        TEXT_COPY(failure->error.fix, usual_fix(failure));
    activity_note_failure(request->api->fleet.activity, failure);
}

static bool is_part_of_pull(const struct request *request)
{
    return request->route && request->route->access == ACCESS_PULL &&
           (request->path.kind == PATH_MANIFEST || request->path.kind == PATH_BLOB) &&
           was_admitted(request) && !is_probe(request);
}

void pull_log_note_manifest(const struct request *request)
{
    if (request->path.kind != PATH_MANIFEST || !is_part_of_pull(request))
        return;

    const struct reference *reference = &request->path.reference;
    struct pull_request manifest = { request_node(request), &request->target.repo, reference,
                                     request->error.kind ? &request->error : NULL };
    bool was_asked = request->outcome != OUTCOME_LOCAL &&
                     (request->outcome != OUTCOME_HIT || !reference->digest.algorithm);

    activity_note_manifest(request->api->fleet.activity, &manifest, clock_us() - request->started,
                           was_asked || manifest.error);
}

void pull_log_end(struct request *request, bool sent)
{
    bool has_failed = request->error.kind && is_part_of_pull(request);
    struct digest_text image = { "" };

    if (request->transfer)
        image = activity_end_transfer(request->api->fleet.activity, &request->transfer,
                                      sent && !has_failed);
    else if (has_failed && request->path.kind == PATH_MANIFEST)
        image = reference_text(&request->path.reference);
    if (has_failed)
        note_failure(request, image);
}
