#include "registry/upstream/resolver.h"

#include <netdb.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/table.h"
#include "registry/upstream/address.h"

#define MAX_NAMES 1024
#define MAX_LOOKUPS 64
#define MAX_ADDRESSES_PER_FAMILY 8
#define ANSWER_LIFETIME SECOND /* only to merge a burst: caching is the system resolver's job */

struct name {
    char *host;
    struct strings addresses; /* of the last lookup that succeeded */
    int failure;              /* getaddrinfo's code for the last lookup */
    bool looking;
    unsigned waiters;
    int64_t started_at, finished_at;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
static struct table names;
static unsigned lookups;

static int ask_system(const char *host, struct strings *out)
{
    struct addrinfo *list;
    unsigned counts[2] = { 0 };
    int code = getaddrinfo(host, NULL, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &list);

    if (code != 0)
        return code;
    for (const struct addrinfo *at = list; at; at = at->ai_next) {
        char text[INET6_ADDRSTRLEN];

        if (counts[at->ai_family == AF_INET6]++ < MAX_ADDRESSES_PER_FAMILY &&
            !getnameinfo(at->ai_addr, at->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST))
            strings_add(out, text);
    }
    freeaddrinfo(list);
    return out->count ? 0 : EAI_NONAME;
}

static void look_up(void *arg)
{
    struct name *name = arg;
    struct strings found = { 0 };
    int failure = ask_system(name->host, &found);

    LOCKED(&lock);
    if (!failure) {
        strings_drop(&name->addresses);
        name->addresses = found;
    } else if (name->addresses.count && !name->failure) {
        log_event(LOG_WARN, "DNS failed; using the last known addresses",
                  LOG_STR("host", name->host), LOG_STR("error", gai_strerror(failure)));
    }
    name->failure = failure;
    name->finished_at = clock_ms();
    name->looking = false;
    lookups--;
    pthread_cond_broadcast(&finished);
}

/* Names that never resolved go first, so that a flood of them displaces nothing of worth. */
static int64_t worth(const struct name *name)
{
    return name->addresses.count ? name->started_at : 0;
}

static bool find_least_worth(UNUSED const char *key, void *value, void *arg)
{
    struct name *name = value, **least = arg;

    if (!name->looking && !name->waiters && (!*least || worth(name) < worth(*least)))
        *least = name;
    return true;
}

static struct name *name_get(const char *host)
{
    struct name *name = table_get(&names, host), *least = NULL;

    if (name)
        return name;
    if (names.count >= MAX_NAMES)
        table_filter(&names, find_least_worth, &least);
    if (least) {
        table_remove(&names, least->host);
        strings_drop(&least->addresses);
        free(least->host);
        free(least);
    }
    name = xalloc(sizeof *name);
    name->host = xstrdup(host);
    table_put(&names, host, name);
    return name;
}

static bool refresh(struct name *name, struct error *err)
{
    int64_t now = clock_ms();

    if (name->looking || (name->addresses.count && now < name->finished_at + ANSWER_LIFETIME))
        return true;
    if (lookups >= MAX_LOOKUPS)
        return fail(err, ERR_UPSTREAM, "cannot resolve %s: %d DNS lookups are unanswered",
                    name->host, MAX_LOOKUPS);
    if (!thread_start(NULL, "dns", look_up, name, err))
        return false;
    name->looking = true;
    name->started_at = now;
    lookups++;
    return true;
}

static bool await(struct name *name, int64_t patience, struct deadline deadline, struct error *err)
{
    AUTO(drop_str) char *awaited = xformat("DNS to resolve %s", name->host);
    bool in_time = true;

    if (name->addresses.count)
        deadline.at = MIN(deadline.at, name->started_at + patience);
    name->waiters++;
    while (name->looking && in_time)
        in_time = deadline_wait(deadline, &finished, &lock, awaited, err);
    name->waiters--;
    if (in_time && name->failure)
        return fail(err, ERR_UPSTREAM, "DNS cannot resolve %s: %s", name->host,
                    gai_strerror(name->failure));
    return in_time;
}

bool resolver_find(const char *host, int64_t patience, struct deadline deadline,
                   struct strings *out, struct error *err)
{
    struct address literal;

    if (address_parse(host, &literal)) {
        strings_add(out, host);
        return true;
    }

    LOCKED(&lock);
    struct name *name = name_get(host);
    bool current = refresh(name, err) && await(name, patience, deadline, err);

    for (size_t i = 0; i < name->addresses.count; i++)
        strings_add(out, name->addresses.items[i]);
    return current || name->addresses.count > 0;
}
