/* Another member of the fleet as an origin of one download. Threads: any. */
#pragma once

#include "registry/origin/origin.h"
#include "registry/origin/peer/message.h"

struct peer_origin_request {
    struct peers *peers;
    struct member_name member;
    struct repo repo;  /* that the blob is asked for in */
    const char *scope; /* as in struct download_request; copied */
    uint64_t rank;     /* of the download; 0 takes only stored blobs */
    int64_t timeout;

    /* If the member has the blob only through another repository, `upstream` must confirm that this
     * one has it too, unless the blob `is_named` by a cached manifest and is open to all clients.
     * With NULL such a blob is refused. */
    struct origin *upstream;
    bool is_named;
};

struct origin *peer_origin_new(const struct peer_origin_request *request);

/* What its last reply showed. */
bool peer_origin_is_complete(const struct origin *origin);     /* the member has stored the blob */
bool peer_origin_was_unconfirmed(const struct origin *origin); /* `upstream` did not confirm it */
