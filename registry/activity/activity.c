#include <stdlib.h>

#include "registry/activity/private.h"

struct activity_log *activity_new(struct cache *cache)
{
    struct activity_log *log = xalloc(sizeof *log);

    log->cache = cache;
    TAILQ_INIT(&log->pulls);
    return log;
}

void activity_drop(struct activity_log **pointer)
{
    AUTO(drop_mem) struct activity_log *log = TAKE(*pointer);

    if (!log)
        return;
    pulls_clear(log);
    free(log->failures);
    table_clear(&log->agents, free);
    snapshot_drop(&log->remote);
}
