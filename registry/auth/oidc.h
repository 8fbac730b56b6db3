/* Logins with an OIDC token. Threads: any function, any thread. */
#pragma once

#include "registry/auth/key_cache.h"
#include "registry/auth/token.h"

/* Fails if an issuer could never work, such as OWN_CLUSTER outside a pod. */
bool oidc_check_config(const struct config *config, struct error *err);

/* Whether `text` is a token that claims to be from a configured issuer. Drop `out` either way. */
bool oidc_recognize(const struct config *config, const char *text, struct jwt *out);

/* Checks the token, and sets `user`, `matches` and `login_expires` in `out`. A token whose claims
 * meet no rule is refused, because anyone can get a valid one from a public issuer. */
bool oidc_log_in(struct key_cache *keys, const struct config *config, const struct jwt *jwt,
                 struct claims *out, struct error *err);

/* Whether the login that made `caller` met the rule's claims. */
bool oidc_meets_rule(const struct claims *caller, const struct config_rule *rule);

/* False once the OIDC token has expired, or a rule that it met is gone or has other claims. */
bool oidc_is_current(const struct config *config, const struct claims *caller);
