/* One request to many members, several at a time. Threads: any. */
#pragma once

#include "registry/origin/peer/message.h"

/* How many members are asked before an upstream is. All are asked only when that fails. */
#define PEER_SAMPLE 16

struct broadcast {
    const json_t *request;
    const char *key;  /* those that would coordinate it are asked first; may be NULL */
    size_t limit;     /* of members; 0 for all */
    bool pushed_only; /* only members that may have pushed content */
    int64_t wait;     /* as in struct peer_call */
    struct latch *stop;

    /* Called for each member, one call at a time. `err->kind` is 0 if the request succeeded. It
     * returns false if no further member need be asked. May be NULL. */
    bool (*visit)(void *arg, const char *member, struct peer_reply *reply, const struct error *err);
    void *arg;
};

/* Returns once every member has answered or failed. */
void peers_broadcast(struct peers *peers, const struct broadcast *broadcast);

/* The member that converts layers to zstd is the coordinator of this key. A search always includes
 * it, since no upstream has what it has made. */
#define CONVERTER_KEY "converter"
