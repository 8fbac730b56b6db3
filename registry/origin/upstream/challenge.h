/* The login that a registry asks for in WWW-Authenticate.
 *
 * Ownership: start from { 0 }; challenge_drop suits AUTO. Threads: all are pure. */
#pragma once

#include "common/base.h"

/* In rising order of preference. */
enum challenge_scheme { CHALLENGE_NONE, CHALLENGE_BASIC, CHALLENGE_BEARER };

struct challenge {
    enum challenge_scheme scheme;
    char *realm, *service, *scope; /* NULL if absent or empty; Bearer always has a realm */
};

/* Reads the challenges of one header, and replaces `*best` with any that is preferable. */
void challenge_parse(const char *header, struct challenge *best);

/* Makes sure that the scope, which may be absent or a placeholder, covers pulling `name`. */
void challenge_cover(struct challenge *challenge, const char *name);

/* Predicts the challenge for `name` from the one that the registry gave for `known_name`. */
struct challenge challenge_predict(const struct challenge *known, const char *known_name,
                                   const char *name);

void challenge_drop(struct challenge *challenge);
