#include "registry/client/resolver.h"

#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "common/table.h"
#include "registry/client/address.h"

#define MAX_NAMES 1024
#define MAX_LOOKUPS 64
#define MAX_ADDRESSES_PER_FAMILY 8
#define FILE_MAX_SIZE (256 * KIB)
#define ANSWER_LIFETIME SECOND /* only to merge a burst: caching is the system resolver's job */

struct resolved_name {
    char *host;
    struct strings addresses; /* of the last lookup that succeeded */
    int failure;              /* getaddrinfo's code for the last lookup */
    bool looking;
    _Atomic bool lists_members; /* all of its addresses count, and none is saved */
    unsigned waiters;
    int64_t started_at, finished_at;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
static struct table names;
static unsigned lookups;
static char *file; /* one line for each name: the name, then its addresses */
static bool unsaved, saving, save_failed;

static int ask_system(const char *host, size_t limit, struct strings *out)
{
    struct addrinfo *list;
    unsigned counts[2] = { 0 };
    int code = getaddrinfo(host, NULL, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &list);

    if (code != 0)
        return code;
    for (const struct addrinfo *at = list; at; at = at->ai_next) {
        char text[INET6_ADDRSTRLEN];

        if (counts[at->ai_family == AF_INET6]++ < limit &&
            !getnameinfo(at->ai_addr, at->ai_addrlen, text, sizeof text, NULL, 0, NI_NUMERICHOST))
            strings_add(out, text);
    }
    freeaddrinfo(list);
    return out->count ? 0 : EAI_NONAME;
}

static bool add_line(const char *host, void *value, void *arg)
{
    const struct strings *addresses = &((struct resolved_name *)value)->addresses;
    AUTO(buf_drop) struct buf line = { 0 };
    struct buf *text = arg;

    for (size_t i = 0; i < addresses->count; i++)
        buf_printf(&line, " %s", addresses->items[i]);
    if (line.length && !((struct resolved_name *)value)->lists_members &&
        text->length + strlen(host) + line.length < FILE_MAX_SIZE)
        buf_printf(text, "%s%s\n", host, line.data);
    return true;
}

/* The process may exit at any point in here, so the temporary file has a fixed name. */
static bool write_file(const struct buf *text, struct error *err)
{
    AUTO(drop_str) char *temporary = xformat("%s.new", file);
    AUTO(drop_fd) int fd = open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

    if (fd >= 0 && file_write_at(fd, text->data, text->length, 0) && rename(temporary, file) == 0)
        return true;
    error_set_errno(err, "writing %s", file);
    unlink(temporary);
    return false;
}

/* Called with the lock, which it releases while it writes. */
static void save(void)
{
    while (file && unsaved && !saving) {
        AUTO(buf_drop) struct buf text = { 0 };
        struct error err;

        table_filter(&names, add_line, &text);
        unsaved = false;
        saving = true;
        pthread_mutex_unlock(&lock);
        bool saved = write_file(&text, &err);
        pthread_mutex_lock(&lock);
        saving = false;
        if (!saved && !save_failed)
            log_event(LOG_WARN, "DNS answers not saved", LOG_ERR(&err));
        save_failed = !saved;
    }
}

/* Name servers rotate their answers, so the order does not count. */
static bool is_same_set(const struct strings *a, const struct strings *b)
{
    for (size_t i = 0; i < a->count; i++)
        if (!strings_contain(b, a->items[i]))
            return false;
    return a->count == b->count;
}

static void look_up(void *arg)
{
    struct resolved_name *name = arg;
    struct strings found = { 0 };
    int failure =
        ask_system(name->host, name->lists_members ? SIZE_MAX : MAX_ADDRESSES_PER_FAMILY, &found);

    LOCKED(&lock);
    if (!failure) {
        unsaved |= !name->lists_members && (save_failed || !is_same_set(&found, &name->addresses));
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
    save();
}

/* Names that never resolved are evicted first, so a flood of them displaces no useful entry. */
static int64_t worth(const struct resolved_name *name)
{
    return name->addresses.count ? name->started_at : 0;
}

static bool find_least_worth(UNUSED const char *key, void *value, void *arg)
{
    struct resolved_name *name = value, **least = arg;

    if (!name->looking && !name->waiters && (!*least || worth(name) < worth(*least)))
        *least = name;
    return true;
}

static struct resolved_name *name_get(const char *host)
{
    struct resolved_name *name = table_get(&names, host), *least = NULL;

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

static void load_line(char *line)
{
    const char *host = strsep(&line, " ");
    struct address ignored;

    if (!line || names.count >= MAX_NAMES || table_get(&names, host))
        return;

    struct resolved_name *name = name_get(host);
    name->started_at = 1; /* ranks above a name that never resolved */
    while (line && name->addresses.count < 2 * (size_t)MAX_ADDRESSES_PER_FAMILY) {
        const char *address = strsep(&line, " ");

        if (address_parse(address, &ignored))
            strings_add(&name->addresses, address);
    }
}

void resolver_keep_in(const char *path)
{
    AUTO(buf_drop) struct buf text = { 0 };
    struct error ignored;

    LOCKED(&lock);
    if (file)
        return;
    file = xstrdup(path);
    if (!file_read(path, FILE_MAX_SIZE, &text, &ignored))
        return;
    /* A last line without a newline may have been truncated in the middle of an address. */
    for (char *rest = text.data; rest && strchr(rest, '\n');)
        load_line(strsep(&rest, "\n"));
}

static bool is_current(const struct resolved_name *name)
{
    return name->looking ||
           (name->addresses.count && clock_ms() < name->finished_at + ANSWER_LIFETIME);
}

/* Waits for at most half of the time, so that the server still has enough to answer. */
static bool await_free_lookup(struct resolved_name *name, struct deadline deadline,
                              struct error *err)
{
    bool in_time = true;

    deadline =
        deadline_within(deadline, name->addresses.count ? 0 : (deadline.at - clock_ms()) / 2);
    name->waiters++;
    while (in_time && lookups >= MAX_LOOKUPS && !is_current(name))
        in_time = deadline_wait(deadline, &finished, &lock, "a free DNS lookup", err);
    name->waiters--;
    if (!in_time && err->kind == ERR_TIMEOUT)
        return fail(err, ERR_BUSY, "cannot resolve %s: %d other DNS lookups are unanswered",
                    name->host, MAX_LOOKUPS);
    return in_time;
}

static bool refresh(struct resolved_name *name, struct deadline deadline, struct error *err)
{
    if (!await_free_lookup(name, deadline, err))
        return false;
    if (is_current(name))
        return true;
    if (!thread_start(NULL, "dns", look_up, name, err))
        return false;
    name->looking = true;
    name->started_at = clock_ms();
    lookups++;
    return true;
}

static bool await(struct resolved_name *name, int64_t max_wait, struct deadline deadline,
                  struct error *err)
{
    AUTO(drop_str) char *awaited = xformat("DNS to resolve %s", name->host);
    bool in_time = true;

    if (name->addresses.count)
        deadline.at = MIN(deadline.at, name->started_at + max_wait);
    name->waiters++;
    while (name->looking && in_time)
        in_time = deadline_wait(deadline, &finished, &lock, awaited, err);
    name->waiters--;
    if (in_time && name->failure)
        return fail(err, ERR_UPSTREAM, "DNS cannot resolve %s: %s", name->host,
                    gai_strerror(name->failure));
    return in_time;
}

static bool find(const char *host, bool lists_members, int64_t max_wait, struct deadline deadline,
                 struct strings *out, struct error *err)
{
    struct address literal;

    if (address_parse(host, &literal)) {
        strings_add(out, host);
        return true;
    }

    LOCKED(&lock);
    struct resolved_name *name = name_get(host);
    if (lists_members)
        name->lists_members = true;

    bool current = refresh(name, deadline, err) && await(name, max_wait, deadline, err);

    for (size_t i = 0; i < name->addresses.count; i++)
        strings_add(out, name->addresses.items[i]);
    return current || name->addresses.count > 0;
}

bool resolver_find(const char *host, int64_t max_wait, struct deadline deadline,
                   struct strings *out, struct error *err)
{
    return find(host, false, max_wait, deadline, out, err);
}

bool resolver_find_all(const char *host, struct deadline deadline, struct strings *out,
                       struct error *err)
{
    return find(host, true, deadline.at - clock_ms(), deadline, out, err);
}
