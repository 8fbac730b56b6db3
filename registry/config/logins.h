/* The settings under auth: OIDC issuers and rules, and how they fit the other kinds of login. */
#pragma once

#include "registry/config/reader.h"

extern const struct section schema_auth;

/* Reads a rule's `claims`, in which maps may nest. */
bool logins_read_claims(struct config_reader *reader, struct node *node, struct config_rule *rule);
void logins_release_claims(struct config_rule *rule);
