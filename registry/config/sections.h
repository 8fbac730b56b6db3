/* Checks and defaults that depend on several keys. Each is the `finish` of a schema section. */
#pragma once

#include "registry/config/reader.h"

bool finish_tls(struct config_reader *reader, const struct node *node, void *target);
bool finish_immutable(struct config_reader *reader, const struct node *node, void *target);
bool finish_quota(struct config_reader *reader, const struct node *node, void *target);
bool finish_upstream(struct config_reader *reader, const struct node *node, void *target);
bool finish_preload(struct config_reader *reader, const struct node *node, void *target);
bool finish_retention(struct config_reader *reader, const struct node *node, void *target);
bool finish_peers(struct config_reader *reader, const struct node *node, void *target);
bool finish_root(struct config_reader *reader, const struct node *node, void *target);
