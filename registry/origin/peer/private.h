/* What the member list (peers.c) shares with the messages (message.c). */
#pragma once

#include "common/seal.h"
#include "common/table.h"
#include "registry/client/http.h"
#include "registry/origin/peer/peers.h"

struct peers {
    struct http_pool *pool;
    uint16_t port;
    struct latch stopping;
    pthread_t thread;
    bool has_thread;
    _Atomic bool has_pushed;

    pthread_mutex_t lock; /* guards the rest; never held across I/O */
    pthread_cond_t resolved;
    struct config *config;
    struct seal_key key;
    struct member_name self;
    struct member *members; /* in the order of their names, this server included */
    size_t count;
    int64_t refreshed_at, refresh_at;
    bool warned_of_dns;

    int64_t answered_at; /* when any member last answered */
    unsigned timeouts;   /* since then */
    int64_t timed_out_at, time_lost;
    bool isolated; /* no member is asked until a probe reaches one */

    struct table seen_ids[2]; /* of the requests of this period and of the one before */
    int64_t period_started;
};

/* How long a call may wait. */
struct call_limits {
    int64_t connect, reply;
};

struct call_limits peers_call_limits(struct peers *peers, bool one_of_many);
void peers_note_answer(struct peers *peers, const char *member, bool has_pushed);
void peers_note_failure(struct peers *peers, const char *member, int64_t started,
                        const struct error *err);
void peers_note_request(struct peers *peers, const char *member, bool has_pushed);
bool peers_is_self(struct peers *peers, const char *member);
