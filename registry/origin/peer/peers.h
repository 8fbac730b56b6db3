/* The other members of a fleet: who they are, which of them answer, and which is responsible for a
 * key. The config and DNS say who the members are, and members never exchange their views.
 *
 * Ownership: from peers_new to peers_drop. Threads: any function, any thread. */
#pragma once

#include "common/thread.h"
#include "registry/config/config.h"

#define MAX_MEMBERS 16384

/* "10.0.0.7:5000" or "[fd00::7]:5000". An empty name means no member. */
struct member_name {
    char text[56];
};

struct peers;

/* `port` is the one that this server listens on. Waits up to a second for DNS. */
struct peers *peers_new(struct config *config, uint16_t port, struct error *err);
bool peers_reconfigure(struct peers *peers, struct config *config, struct error *err);
void peers_stop(struct peers *peers);  /* ends all calls; accepts NULL */
void peers_drop(struct peers **peers); /* accepts NULL; suits AUTO */

struct member_name peers_self(struct peers *peers);
size_t peers_count(struct peers *peers); /* this server included */

/* The member that coordinates `key`, by rendezvous hashing among those that answer. False if that
 * is this server. */
bool peers_coordinator(struct peers *peers, const char *key, struct member_name *out);

/* Up to `limit` other members that answer, those first that would coordinate `key`. With
 * `pushed_only`, it leaves out members that are known to have no pushed content. The caller frees
 * the array. */
struct member_name *peers_list(struct peers *peers, const char *key, size_t limit, bool pushed_only,
                               size_t *count);

/* Whether so many calls have timed out that no member is asked for now. */
bool peers_are_unreachable(struct peers *peers);

/* Says that this server has pushed content, and returns true the first time. Each message tells
 * its receiver. */
bool peers_note_own_push(struct peers *peers);

struct member_status {
    struct member_name name;
    bool is_self, contacted, down;
    char problem[256]; /* why it is down */
};

/* In the order of their names. The caller frees the array. */
struct member_status *peers_status(struct peers *peers, size_t *count);
