/* An upstream registry's repository as an origin of downloads. Threads: any. */
#pragma once

#include "registry/origin/origin.h"
#include "registry/origin/upstream/session.h"

/* Takes the session. */
struct origin *upstream_origin_new(struct upstream_session session, unsigned connection_limit);
