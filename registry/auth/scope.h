/* The scopes that a token is asked for, such as "repository:team/app:pull,push". A set of scopes is
 * text with a space between them. Threads: all are pure. */
#pragma once

#include "common/params.h"

/* They travel in the token, which must fit the header limits of common proxies. */
#define MAX_SCOPES_SIZE (4 * KIB)

/* The status page's. On its own, it allows reading /api/v1/ and /metrics as its user, and no more.
 */
#define VIEW_SCOPE "registry:status:view"

/* Joins every `scope` parameter. `*out`, for the caller to free, is NULL if there is no scope. */
bool scopes_gather(const struct params *params, char **out, struct error *err);

/* The set of `enum right` that the scopes ask for on a repository; never RIGHT_ADMIN. */
unsigned scopes_rights(const char *scopes, const char *repository);

bool scopes_have_catalog(const char *scopes);
bool scopes_only_pull(const char *scopes); /* false for NULL */
