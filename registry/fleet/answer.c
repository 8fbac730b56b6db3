/* The requests that members send each other. */
#include "common/log.h"
#include "registry/fleet/private.h"
#include "registry/pull/peers/blobs.h"
#include "registry/pull/peers/grants.h"
#include "registry/pull/peers/manifests.h"
#include "registry/pull/peers/pushed.h"
#include "registry/pull/peers/referrers.h"

static bool answer_ping(UNUSED struct cache *cache, UNUSED const json_t *request,
                        UNUSED json_t *reply, UNUSED struct error *err)
{
    return true;
}

static bool answer_get_blob(const struct fleet *fleet, const json_t *request,
                            struct fleet_answer *out, struct error *err)
{
    out->blob = blob_reader_open_for_peer(fleet->cache, request, out->fields, err);
    if (!out->blob)
        return false;

    uint64_t size = blob_reader_size(out->blob);
    out->from = message_number(request, "offset", 0);
    out->to = size == SIZE_UNKNOWN ? size : MIN(message_number(request, "end", size), size);
    return out->from == 0 || (size != SIZE_UNKNOWN && out->from < out->to) ||
           fail(err, ERR_NOT_FOUND, "the blob is not known to have that range");
}

/* The member has been sent bytes that do not match the digest. */
static bool answer_check_blob(struct cache *cache, const json_t *request, UNUSED json_t *reply,
                              struct error *err)
{
    struct digest digest;

    if (!digest_parse(message_text(request, "digest"), &digest, err))
        return false;
    if (store_check_blob(cache_store(cache), &digest, err))
        log_event(LOG_WARN, "a peer received wrong bytes from here, but the stored file is intact",
                  LOG_STR("peer", message_member(request, "from").text),
                  LOG_STR("digest", digest_text(&digest).text));
    return true;
}

static bool answer_activity(const struct fleet *fleet, const json_t *request,
                            struct fleet_answer *out, UNUSED struct error *err)
{
    activity_answer(fleet->activity, request, out->fields);
    return true;
}

/* Each has one handler, of the form that it needs. */
static const struct {
    const char *op;
    bool (*with_fields)(struct cache *cache, const json_t *request, json_t *reply,
                        struct error *err);
    bool (*with_body)(struct cache *cache, const json_t *request, json_t *reply, struct buf *body,
                      struct error *err);
    fleet_handler *with_fleet;
} operations[] = {
    { "ping", answer_ping },
    { "report", answer_report },
    { "find_blob", answer_find_blob },
    { "get_blob", .with_fleet = answer_get_blob },
    { "check_blob", answer_check_blob },
    { "resolve", .with_body = answer_resolve },
    { "find_manifest", .with_body = answer_find_manifest },
    { "referrers", answer_referrers },
    { "grant", answer_grant },
    { "variant", .with_fleet = answer_variant },
    { "pushed", answer_pushed },
    { "names", answer_names },
    { "delete", answer_delete },
    { "upload", .with_fleet = answer_upload },
    { "images", .with_fleet = answer_images },
    { "warm", .with_fleet = answer_warm },
    { "pin_pushed", .with_fleet = answer_pin_pushed },
    { "unpin", .with_fleet = answer_unpin },
    { "remove", .with_fleet = answer_remove },
    { "activity", .with_fleet = answer_activity },
};

bool fleet_answer(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                  struct error *err)
{
    for (size_t i = 0; i < LENGTH(operations); i++) {
        if (!text_equal(operations[i].op, message_text(request, "op")))
            continue;
        if (operations[i].with_fields)
            return operations[i].with_fields(fleet->cache, request, out->fields, err);
        if (operations[i].with_body)
            return operations[i].with_body(fleet->cache, request, out->fields, &out->body, err);
        return operations[i].with_fleet(fleet, request, out, err);
    }
    return fail(err, ERR_UNSUPPORTED,
                "this member runs version " STOWAGE_VERSION ", which lacks that request");
}

void fleet_answer_drop(struct fleet_answer *answer)
{
    json_decref(TAKE(answer->fields));
    buf_drop(&answer->body);
    blob_reader_close(&answer->blob);
}
