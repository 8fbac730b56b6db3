/* zstd variants in a fleet. One member converts all cached images, so that each layer is converted
 * once, and a pushed image is converted by the member that has it. The others ask which variant a
 * manifest has, and then fetch its parts like any other content. */
#include "storage/variants.h"
#include "registry/derive/variant.h"
#include "registry/fleet/private.h"
#include "registry/pull/peers/manifests.h"
#include "registry/pull/peers/pushed.h"

#define ANSWER_MAX_WAIT SECOND

static void offer_own(const struct fleet *fleet, const struct repo *repo, bool by_tag, bool suits,
                      struct document *document)
{
    /* A client that comes for a variant's manifest is about to come for its layers. */
    if (by_tag)
        variant_choose(fleet->convert_queue, fleet->cache, repo, suits, document);
    else
        derived_lease(cache_store(fleet->cache), repo, &document->digest);
}

static bool take_variant(void *document, UNUSED const char *member, struct peer_reply *reply,
                         const struct error *err)
{
    struct peer_manifest variant = { 0 };

    if (err->kind || !reply->body || !reply_read_manifest(reply, &variant))
        return true;
    document_drop(document);
    *(struct document *)document = variant.document;
    return false;
}

void fleet_offer_variant(const struct fleet *fleet, const struct target *target, bool by_tag,
                         bool suits, struct document *document)
{
    struct peers *peers =
        target->upstream ? cache_peers(fleet->cache) : cache_pushed_peers(fleet->cache);
    struct member_name converter;

    if (!peers || (target->upstream ? !variant_converter(fleet->cache, target, &converter)
                                    : blob_info(cache_store(fleet->cache), &target->repo,
                                                &document->digest, &(struct blob_info){ 0 }))) {
        offer_own(fleet, &target->repo, by_tag, suits, document);
        return;
    }

    json_auto_t *request = message_new("variant", &target->repo);
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
    struct error err = { 0 };

    message_set_text(request, "reference", digest_text(&document->digest).text);
    message_set_flag(request, "by_tag", by_tag);
    message_set_flag(request, "suits", suits);
    if (!target->upstream)
        peers_broadcast(peers,
                        &(struct broadcast){ request, .pushed_only = true, .wait = ANSWER_MAX_WAIT,
                                             .visit = take_variant, .arg = document });
    else if (peer_ping(peers, converter.text, NULL) &&
             peer_call(peers, &(struct peer_call){ converter.text, request, ANSWER_MAX_WAIT },
                       &reply, &err))
        take_variant(document, converter.text, &reply, &(struct error){ 0 });
}

bool answer_variant(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                    struct error *err)
{
    AUTO(config_drop) struct config *config = cache_config(fleet->cache);
    AUTO(target_drop) struct target target = { 0 };
    AUTO(document_drop) struct document document = { 0 };
    struct store *store = cache_store(fleet->cache);
    struct reference reference;
    enum outcome outcome;
    struct repo repo;

    if (!message_image(request, &repo, &reference, err) ||
        !cache_target(fleet->cache, &repo, &target, err))
        return false;
    if (!variant_enabled(config, &target) ||
        (target.upstream && upstream_config(target.upstream)->passthrough))
        return true;
    if (target.upstream
            ? !cache_manifest(fleet->cache, &target, &reference, &document, &outcome, err)
            : !document_load(store, &repo, &reference.digest, &document, err))
        return false;

    /* The layers may never be pulled through this member, so it fetches them itself. */
    if (target.upstream && !derived_find(store, &repo, &reference.digest, &(struct derived){ 0 }) &&
        !derived_source(store, &repo, &reference.digest, &(struct digest){ 0 }))
        cache_notify(fleet->cache, CACHE_PULLED, &target, &document);
    offer_own(fleet, &repo, message_flag(request, "by_tag"), message_flag(request, "suits"),
              &document);
    if (!digest_equal(&document.digest, &reference.digest))
        reply_set_manifest(out->fields, &out->body, &document);
    return true;
}
