/* What the files behind /api/v1/, /metrics and the status page share. Private to api/. */
#pragma once

#include "common/encoding.h"
#include "registry/api/request.h"
#include "registry/images/retention/prune.h"

/* images.c */

/* An image name as the operator wrote it, and what it resolves to. */
struct named_image {
    struct repo repo;
    struct reference reference;
};

/* Reads the request's JSON object, for the caller to json_decref, and its member "image". */
json_t *admin_read_order(const struct request *request, struct named_image *image,
                         struct error *err);

/* For a list: adds the repositories that a name may mean, as repo_text gives them. `reference` is
 * left { 0 } if the name has no tag or digest. */
bool admin_read_name(const struct request *request, const char *text, struct strings *repositories,
                     struct reference *reference, struct error *err);

/* Unambiguous names, as JSON strings. */
json_t *admin_repo_name(const struct request *request, const struct repo *repo);
json_t *admin_image_name(const struct request *request, const struct repo *repo,
                         const struct reference *reference);

/* access_may_see, for lists that include cached repositories. */
bool admin_may_see(const struct request *request, const struct repo *repo);

json_t *json_time(int64_t wall_ms); /* RFC 3339, or null for 0 */

/* image_list.c */

bool admin_is_visible(const struct repo *repo, const void *request); /* admin_may_see as a filter */
bool admin_read_page(const struct request *request, size_t *limit, size_t *offset,
                     struct error *err);

/* Leaves `out` as it is if the query lacks the parameter. */
bool admin_read_count(const struct request *request, const char *name, size_t *out,
                      struct error *err);

/* prune.c */

/* Works for about `duration`, and makes the job's next line. */
enum progress admin_advance_prune(const struct request *request, struct prune *prune, bool dry_run,
                                  int64_t duration, json_t **line, struct error *err);

/* status.c */

json_t *json_count(uint64_t count); /* null for SIZE_UNKNOWN */

/* activity.c */

/* Adds pulls, rollouts, failures and nodes, and to each listed member what it says of itself. */
void admin_add_activity(json_t *status, const struct request *request);

/* metrics.c */

/* The health of an entry of the config. For a pattern it sums up the hosts that were admitted,
 * and has the host and the text of the latest error among them. The caller frees the array, which
 * has the order of config->upstreams. */
struct upstream_health *admin_upstream_health(const struct request *request);
