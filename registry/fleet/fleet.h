/* What a member does for the whole fleet, beyond fetching: it answers the other members, and has
 * commands and pushes take effect on all. Without a fleet, each function acts on this server alone.
 *
 * Ownership: struct fleet borrows its members. Threads: any function, any thread. */
#pragma once

#include "registry/activity/activity.h"
#include "registry/derive/convert_queue.h"
#include "registry/images/images.h"
#include "registry/images/warm_job.h"
#include "registry/push/push.h"

struct fleet {
    struct cache *cache;
    struct uploads *uploads;
    struct convert_queue *convert_queue;
    struct activity_log *activity;
};

/* The answer to another member's request. Start from { json_object() }; fleet_answer_drop suits
 * AUTO. */
struct fleet_answer {
    json_t *fields;
    struct buf body;          /* a manifest, or a part of an upload */
    struct blob_reader *blob; /* or else this, from `from` to `to` */
    uint64_t from, to;
};

bool fleet_answer(const struct fleet *fleet, const json_t *request, struct fleet_answer *out,
                  struct error *err);
void fleet_answer_drop(struct fleet_answer *answer);

/* As images_list, with the images of every member that answers. */
bool fleet_list(struct cache *cache, const struct image_query *query, struct image_page *out,
                struct error *err);

/* As images_remove, images_pin_pushed and images_unpin, on every member that answers. */
bool fleet_remove(struct cache *cache, const struct repo *repo, const struct reference *reference,
                  struct purge_result *out, struct error *err);
bool fleet_pin_pushed(struct cache *cache, const struct repo *repo,
                      const struct reference *reference, struct error *err);
bool fleet_unpin(struct cache *cache, const struct repo *repo, const struct reference *reference,
                 struct error *err);

/* Has every other member warm or pin an image, on a thread of its own. NULL if there is no fleet,
 * or if the image was pushed. Dropping it tells the members to stop. */
struct fleet_warm *fleet_warm_start(struct cache *cache, const struct warm_request *request);
void fleet_warm_drop(struct fleet_warm **warm); /* accepts NULL; suits AUTO */

struct fleet_warm_status {
    unsigned members, done; /* other than this server; the rest are down or still working */
};

/* Waits up to `timeout`. It fails if a member has refused, but not for one that is down. */
enum progress fleet_warm_await(struct fleet_warm *warm, int64_t timeout,
                               struct fleet_warm_status *out, struct error *err);

/* As upload_borrow, and it moves an upload here if another member has it. A load balancer may send
 * each request of a push to another member. */
struct upload *fleet_borrow_upload(const struct fleet *fleet, const struct repo *repo,
                                   const char *owner, const char *id, struct error *err);

/* For a manifest that a client has asked for where zstd is on: queues its conversion and, if it
 * was asked for `by_tag` and the client `suits`, puts its variant in its place. */
void fleet_offer_variant(const struct fleet *fleet, const struct target *target, bool by_tag,
                         bool suits, struct document *document);
