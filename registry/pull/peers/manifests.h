/* Manifests in a fleet: both sides of the messages about them. Threads: any. */
#pragma once

#include "registry/origin/peer/broadcast.h"
#include "registry/pull/cache.h"

/* A manifest as another member gave it. Start from { 0 }, and drop the document. */
struct peer_manifest {
    struct document document; /* verified; it has no body if none was asked for */
    uint64_t size;
    int64_t checked; /* clock_wall_ms() when its tag was confirmed by the upstream, or pushed */
    bool stale;      /* the upstream could not confirm the tag */
};

/* The member that asks the upstream about a reference for the whole fleet. False if that is this
 * server, as it is without a fleet and for a passthrough upstream, where each client's login
 * counts. */
bool manifest_coordinator(struct cache *cache, const struct upstream *upstream,
                          const struct repo *repo, const struct reference *reference,
                          struct member_name *out);

struct resolve_request {
    const struct upstream_session *session;
    const struct reference *reference;
    bool head;
    struct digest held; /* a manifest whose body need not be sent, or { 0 } */
    struct latch *stop;
};

/* Asks the coordinator. ERR_UNSUPPORTED if the caller should ask the upstream itself. */
bool peers_resolve(struct cache *cache, const struct resolve_request *request,
                   struct peer_manifest *out, struct error *err);
bool answer_resolve(struct cache *cache, const json_t *request, json_t *reply, struct buf *body,
                    struct error *err);

/* Replaces `*out` if a member has stored the digest, or a newer manifest for the tag. */
bool peers_find_manifest(struct cache *cache, const struct repo *repo,
                         const struct reference *reference, bool everyone,
                         struct peer_manifest *out);
bool answer_find_manifest(struct cache *cache, const json_t *request, json_t *reply,
                          struct buf *body, struct error *err);

/* For other messages that carry a manifest. The first takes the document's body. */
void reply_set_manifest(json_t *reply, struct buf *body, struct document *document);
bool reply_read_manifest(struct peer_reply *reply, struct peer_manifest *out);
