#include "registry/auth/throttle.h"

#include <stdlib.h>

/* A key is kept until its delay ends and each failure costs a bcrypt, so this is hard to reach. */
#define MAX_KEYS 16384

struct login_penalty {
    int64_t paid_off; /* when the delay for the failures so far ends */
    bool trying;
};

static bool keep_debt(UNUSED const char *key, void *value, UNUSED void *arg)
{
    const struct login_penalty *debt = value;

    if (debt->trying || debt->paid_off > clock_ms())
        return true;
    free(value);
    return false;
}

bool throttle_enter(struct throttle *throttle, const char *key)
{
    struct login_penalty *debt;

    LOCKED(&throttle->lock);
    while ((debt = table_get(&throttle->keys, key)) && debt->trying)
        pthread_cond_wait(&throttle->changed, &throttle->lock);

    if (!debt && throttle->keys.count >= MAX_KEYS)
        table_filter(&throttle->keys, keep_debt, NULL);
    if (!debt && throttle->keys.count < MAX_KEYS)
        table_put(&throttle->keys, key, debt = xalloc(sizeof *debt));
    if (!debt || debt->paid_off - clock_ms() > (THROTTLE_BURST - 1) * THROTTLE_INTERVAL)
        return false;
    debt->trying = true;
    return true;
}

void throttle_leave(struct throttle *throttle, const char *key, bool succeeded)
{
    LOCKED(&throttle->lock);
    struct login_penalty *debt = table_get(&throttle->keys, key);

    debt->trying = false;
    if (!succeeded)
        debt->paid_off = MAX(debt->paid_off, clock_ms()) + THROTTLE_INTERVAL;
    else if (debt->paid_off <= clock_ms())
        free(table_remove(&throttle->keys, key));
    pthread_cond_broadcast(&throttle->changed);
}

void throttle_drop(struct throttle *throttle)
{
    table_clear(&throttle->keys, free);
}
