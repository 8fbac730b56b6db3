/* Requests between members.
 *
 * A request is a JSON object with an "op", sealed with the fleet's key and sent as the body of a
 * POST to PEER_ROUTE. It names its receiver, the time and a random id, so it cannot be sent again
 * or elsewhere. The reply repeats the id and is sealed too: in the body, or in PEER_HEADER if the
 * body is a blob or a manifest, which its receiver checks by digest. A member ignores fields that
 * it does not know, and answers an unknown op with ERR_UNSUPPORTED.
 *
 * Ownership: requests are borrowed. Threads: any function, any thread; a reply belongs to one. */
#pragma once

#include <jansson.h>

#include "common/oci/reference.h"
#include "registry/client/http.h"
#include "registry/origin/peer/peers.h"

#define PEER_ROUTE "/peer/v1"
#define PEER_HEADER "Stowage-Peer"
#define PEER_MAX_REQUEST_SIZE (64 * KIB)

/* Start from { 0 }; peer_reply_drop suits AUTO. */
struct peer_reply {
    bool answered; /* also with an error, which is then the member's own */
    json_t *fields;
    struct http_stream *body; /* NULL if there is none */
};

struct peer_call {
    const char *member;
    const json_t *request;
    /* How long the member may work on it. With 0 it must answer at once, or it counts as down. */
    int64_t wait;
    struct latch *stop; /* may be NULL */
    bool one_of_many;   /* others are asked at the same time, so this one is given less time */
};

bool peer_call(struct peers *peers, const struct peer_call *call, struct peer_reply *out,
               struct error *err);
void peer_reply_drop(struct peer_reply *reply);
bool peer_ping(struct peers *peers, const char *member, struct latch *stop);

/* Checks a request's body, and returns it for the caller to json_decref. If the sender has the key
 * but the request must be refused, it is returned all the same, with `err->kind` set. */
json_t *peer_open_request(struct peers *peers, const char *body, struct error *err);

/* The sealed reply, for the caller to free: `fields`, or else the error. */
char *peer_seal_reply(struct peers *peers, const json_t *request, json_t *fields,
                      const struct error *err);

/* Fields of messages. A missing or malformed one reads as `otherwise`, "" or false. */

json_t *message_new(const char *op, const struct repo *repo);
void message_set_text(json_t *message, const char *key, const char *text); /* unless NULL or "" */
void message_set_number(json_t *message, const char *key,
                        uint64_t number); /* unless SIZE_UNKNOWN */
void message_set_flag(json_t *message, const char *key, bool flag);
void message_set_digest(json_t *message, const char *key, const struct digest *digest);

const char *message_text(const json_t *message, const char *key);
uint64_t message_number(const json_t *message, const char *key, uint64_t otherwise);
bool message_flag(const json_t *message, const char *key);
struct member_name message_member(const json_t *message, const char *key);
struct digest message_digest(const json_t *message, const char *key); /* or { 0 } */
bool message_repo(const json_t *message, struct repo *out, struct error *err);
bool message_image(const json_t *message, struct repo *repo, struct reference *reference,
                   struct error *err);
