/* The route by which the members of a fleet call each other. */
#include "registry/api/request.h"
#include "registry/origin/peer/message.h"

static bool reply_blob(struct request *request, const json_t *message, struct fleet_answer *answer)
{
    /* The body sink and the log name the blob by these. */
    request->path.reference.digest = message_digest(message, "digest");
    message_repo(message, &request->target.repo, &(struct error){ 0 });
    body_open(&request->reply_body, TAKE(answer->blob));
    body_add_range(&request->reply_body, (struct byte_range){ answer->from, answer->to });
    return reply_with_body(request, MHD_HTTP_OK);
}

bool serve_peer(struct request *request, struct error *err)
{
    struct peers *peers = cache_peers(request->api->cache);
    AUTO(fleet_answer_drop) struct fleet_answer answer = { json_object() };

    if (!peers)
        return fail(err, ERR_NOT_FOUND, "no such route" FIX "the registry is under /v2/");
    if (request->config->peers.tls && net_conn_peer(request->conn)->transport == NET_PLAIN)
        return fail(err, ERR_DENIED, "the members of this fleet use TLS (peers.tls)");

    json_auto_t *message = peer_open_request(peers, request->body.data, err);
    if (!message)
        return false;

    bool ok = !err->kind && fleet_answer(&request->api->fleet, message, &answer, err);
    AUTO(drop_str)
    char *sealed = peer_seal_reply(peers, message, answer.fields, ok ? &(struct error){ 0 } : err);

    if (!ok || (!answer.blob && !answer.body.data))
        return reply_text(request, MHD_HTTP_OK, sealed);
    reply_header(request, PEER_HEADER, "%s", sealed);
    return answer.blob ? reply_blob(request, message, &answer)
                       : reply_buf(request, MHD_HTTP_OK, "application/octet-stream", &answer.body);
}
