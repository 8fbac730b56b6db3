/* The answers to other members that fleet/ gives itself. answer.c lists all requests. */
#pragma once

#include "registry/fleet/fleet.h"
#include "registry/origin/peer/broadcast.h"

typedef bool fleet_handler(const struct fleet *fleet, const json_t *request,
                           struct fleet_answer *out, struct error *err);

fleet_handler answer_images;               /* listing.c */
fleet_handler answer_remove, answer_unpin; /* removal.c */
fleet_handler answer_pin_pushed;           /* removal.c */
fleet_handler answer_upload;               /* takeover.c */
fleet_handler answer_variant;              /* variants.c */
fleet_handler answer_warm;                 /* warm.c */
