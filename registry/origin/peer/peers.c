/* The member list, and the thread that refreshes it and probes members that are down. */
#include <endian.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "registry/client/address.h"
#include "registry/client/resolver.h"
#include "registry/origin/peer/message.h"
#include "registry/origin/peer/private.h"

#define TICK 500
#define REFRESH_INTERVAL (5 * SECOND)
#define REFRESH_INTERVAL_PER_MEMBER 30 /* so that a large fleet does not flood its DNS server */
#define DNS_MAX_WAIT (2 * SECOND)
#define PROBES_PER_TICK 4
#define LONGEST_PROBE_INTERVAL (15 * SECOND)

/* A member announces its first push, and this covers an announcement that was lost. */
#define NO_PUSHES_LIFETIME MINUTE

/* When every packet is dropped, a pull may lose two seconds in all. So the first call waits for at
 * most LONG_WAIT, those after a timeout for SHORT_WAIT, and after ISOLATED_AFTER all members count
 * as down until a probe reaches one. LONG_WAIT leaves time to resend one lost SYN. */
#define LONG_WAIT 1500
#define COLD_CONNECT_WAIT 500
#define SHORT_WAIT 400
#define ISOLATED_AFTER 1250
#define RECENT (30 * SECOND)

struct member {
    struct member_name name;
    uint64_t hash;
    bool is_self, contacted, has_pushed;
    int64_t no_pushes_until;
    char *problem; /* NULL unless it is down */
    unsigned failures;
    int64_t probe_at;
};

static uint64_t hash_of(const char *text)
{
    uint64_t hash;

    memcpy(&hash, digest_of(DIGEST_SHA256, text, strlen(text)).bytes, sizeof hash);
    return le64toh(hash);
}

/* Every member must compute the same score, so this is part of the protocol. */
static uint64_t score(const struct member *member, uint64_t key)
{
    uint64_t mixed = (member->hash ^ key) * 0x9e3779b97f4a7c15;

    mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15;
    return mixed ^ mixed >> 32;
}

/* A member, and a member_name, start with the text of the name. */
static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

/* Needs the lock. */
static struct member *find(const struct peers *peers, const char *name)
{
    return peers->count
               ? bsearch(name, peers->members, peers->count, sizeof(struct member), compare_names)
               : NULL;
}

static struct member_name name_of(const char *address, uint16_t port)
{
    struct member_name name;

    TEXT_COPY(name.text, url_endpoint(address, port).text);
    return name;
}

/* The address that this machine would send from to reach `address`. No packet is sent. */
static bool source_address(const char *address, char out[INET6_ADDRSTRLEN])
{
    struct addrinfo hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM }, *target;
    struct sockaddr_storage source;
    socklen_t length = sizeof source;

    if (getaddrinfo(address, "9", &hints, &target) != 0)
        return false;

    AUTO(drop_fd) int fd = socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool routed = fd >= 0 && connect(fd, target->ai_addr, target->ai_addrlen) == 0;

    freeaddrinfo(target);
    return routed && getsockname(fd, (struct sockaddr *)&source, &length) == 0 &&
           getnameinfo((struct sockaddr *)&source, length, out, INET6_ADDRSTRLEN, NULL, 0,
                       NI_NUMERICHOST) == 0;
}

/* "host" or "host:port", as the config spells it. */
static bool split_member(const char *text, uint16_t default_port, struct url *out)
{
    AUTO(drop_str) char *full = xformat("http://%s", text);
    const char *colon = strrchr(text, ':');

    if (!url_parse(NULL, full, out, &(struct error){ 0 }))
        return false;
    if (!colon || strchr(colon, ']'))
        out->port = default_port;
    return true;
}

/* NULL if the server listens on every address. */
static const char *listen_address(const struct config *config)
{
    const char *host = config->listen_host;

    return host && address_parse(host, &(struct address){ 0 }) && !text_equal(host, "0.0.0.0") &&
                   !text_equal(host, "::")
               ? host
               : NULL;
}

static bool leads_here(const struct config *config, uint16_t port, const char *name)
{
    AUTO(url_drop) struct url url = { 0 };
    struct address address, own;
    char source[INET6_ADDRSTRLEN];

    if (!split_member(name, port, &url) || url.port != port || !address_parse(url.host, &address))
        return false;
    if (listen_address(config))
        return address_parse(listen_address(config), &own) &&
               memcmp(&own, &address, sizeof own) == 0;
    return address_is_loopback(&address) ||
           (source_address(url.host, source) && text_equal(source, url.host));
}

static struct config *config_of(struct peers *peers)
{
    LOCKED(&peers->lock);
    return config_ref(peers->config);
}

bool peers_is_self(struct peers *peers, const char *name)
{
    pthread_mutex_lock(&peers->lock);
    const struct member *member = find(peers, name);
    bool is_listed = member, is_self = member && member->is_self;
    pthread_mutex_unlock(&peers->lock);

    AUTO(config_drop) struct config *config = config_of(peers);
    return is_listed ? is_self : leads_here(config, peers->port, name);
}

/* Appends a struct member_name for each address of `text`. */
static bool resolve(struct peers *peers, const char *text, struct buf *names, struct error *err)
{
    AUTO(strings_drop) struct strings addresses = { 0 };
    AUTO(url_drop) struct url url = { 0 };
    struct deadline deadline = { clock_ms() + DNS_MAX_WAIT, &peers->stopping };

    if (!split_member(text, peers->port, &url) ||
        !resolver_find_all(url.host, deadline, &addresses, err))
        return false;
    for (size_t i = 0;
         i < addresses.count && names->length / sizeof(struct member_name) < MAX_MEMBERS; i++) {
        struct member_name name = name_of(addresses.items[i], url.port);

        buf_add(names, &name, sizeof name);
    }
    return true;
}

/* The name that the others know this server by. They must hash the same name as it does. */
static struct member_name find_self(struct peers *peers, const struct config *config,
                                    const struct member_name *names, size_t count)
{
    AUTO(buf_drop) struct buf configured = { 0 };
    AUTO(url_drop) struct url first = { 0 };
    char source[INET6_ADDRSTRLEN];

    if (config->peers.address &&
        resolve(peers, config->peers.address, &configured, &(struct error){ 0 }) && configured.data)
        return *(struct member_name *)configured.data;
    for (size_t i = 0; i < count; i++)
        if (peers_is_self(peers, names[i].text))
            return names[i];
    if (!listen_address(config) && count && split_member(names->text, 0, &first) &&
        source_address(first.host, source))
        return name_of(source, peers->port);
    return name_of(listen_address(config) ?: "127.0.0.1", peers->port);
}

static void free_members(struct member *members, size_t count)
{
    for (size_t i = 0; i < count; i++)
        free(members[i].problem);
    free(members);
}

/* `names` is sorted. What is known of a member that stays is kept. */
static void replace_members(struct peers *peers, const struct config *config,
                            struct member_name self, const struct member_name *names,
                            size_t name_count)
{
    struct member *members = xalloc(name_count * sizeof *members);
    size_t count = 0;

    for (size_t i = 0; i < name_count; i++)
        if (i == 0 || !text_equal(names[i].text, names[i - 1].text))
            members[count++] = (struct member){ names[i], hash_of(names[i].text),
                                                text_equal(names[i].text, self.text) ||
                                                    peers_is_self(peers, names[i].text) };

    LOCKED(&peers->lock);
    for (size_t i = 0; i < count; i++) {
        struct member *old = find(peers, members[i].name.text);

        if (old && old->is_self == members[i].is_self) {
            members[i] = *old;
            old->problem = NULL;
        }
    }
    if (count != peers->count || !text_equal(self.text, peers->self.text))
        log_event(LOG_INFO, "peers", LOG_NUM("members", count), LOG_STR("self", self.text));
    free_members(peers->members, peers->count);
    peers->members = members;
    peers->count = count;
    peers->self = self;
    peers->refreshed_at = clock_ms();
    /* A reload during the lookup has asked for another. */
    if (config == peers->config)
        peers->refresh_at =
            clock_ms() + MAX(REFRESH_INTERVAL, (int64_t)count * REFRESH_INTERVAL_PER_MEMBER);
    pthread_cond_broadcast(&peers->resolved);
}

static void refresh(struct peers *peers)
{
    AUTO(config_drop) struct config *config = config_of(peers);
    AUTO(buf_drop) struct buf names = { 0 };
    const size_t size = sizeof(struct member_name);
    struct error err = { 0 };
    bool resolved = true;

    for (size_t i = 0; i < config->peers.members.count; i++)
        resolved &= resolve(peers, config->peers.members.items[i], &names, &err);
    if (!resolved && !peers->warned_of_dns && !peers->stopping.raised)
        log_event(LOG_WARN, "a name in peers.members has no address yet", LOG_ERR(&err));
    peers->warned_of_dns = !resolved;

    struct member_name self =
        find_self(peers, config, (struct member_name *)names.data, names.length / size);
    buf_add(&names, &self, size);
    qsort(names.data, names.length / size, size, compare_names);
    replace_members(peers, config, self, (struct member_name *)names.data, names.length / size);
}

/* The member that has waited longest for its probe. In isolation all need one, since those that
 * timed out may be the only ones that are gone. */
static bool take_probe(struct peers *peers, struct member_name *out)
{
    struct member *due = NULL;

    LOCKED(&peers->lock);
    for (struct member *member = peers->members; member < peers->members + peers->count; member++)
        if ((member->problem || (peers->isolated && !member->is_self)) &&
            member->probe_at <= clock_ms() && (!due || member->probe_at < due->probe_at))
            due = member;
    if (due) {
        due->probe_at = clock_ms() + LONGEST_PROBE_INTERVAL;
        *out = due->name;
    }
    return due;
}

static bool is_refresh_due(struct peers *peers)
{
    LOCKED(&peers->lock);
    return clock_ms() >= peers->refresh_at;
}

static void peers_main(void *arg)
{
    struct peers *peers = arg;
    struct member_name name;

    do {
        if (is_refresh_due(peers))
            refresh(peers);
        for (int i = 0; i < PROBES_PER_TICK && !peers->stopping.raised && take_probe(peers, &name);
             i++)
            peer_ping(peers, name.text, NULL);
    } while (latch_sleep(&peers->stopping, TICK));
}

bool peers_reconfigure(struct peers *peers, struct config *config, struct error *err)
{
    struct seal_key key;

    if (!config->peers.key_file) /* turning peers off waits for a restart */
        return true;
    if (!seal_key_read(config->peers.key_file, &key, err))
        return fail_context(err, "peers.key_file");

    LOCKED(&peers->lock);
    /* Hashed once more, so that a file which is also the token key gives another key here. */
    memcpy(peers->key.bytes, digest_of(DIGEST_SHA256, &key, sizeof key).bytes, sizeof key);
    config_drop(&peers->config);
    peers->config = config_ref(config);
    peers->refresh_at = 0;
    return true;
}

struct peers *peers_new(struct config *config, uint16_t port, struct error *err)
{
    AUTO(peers_drop) struct peers *peers = xalloc(sizeof *peers);
    int64_t deadline = clock_ms() + SECOND;

    peers->pool = http_pool_new();
    peers->port = port;
    if (!peers_reconfigure(peers, config, err) ||
        !(peers->has_thread = thread_start(&peers->thread, "peers", peers_main, peers, err)))
        return NULL;
    pthread_mutex_lock(&peers->lock);
    while (!peers->count && cond_wait_until(&peers->resolved, &peers->lock, deadline))
        continue;
    pthread_mutex_unlock(&peers->lock);
    return TAKE(peers);
}

void peers_stop(struct peers *peers)
{
    if (peers)
        latch_raise(&peers->stopping);
}

void peers_drop(struct peers **pointer)
{
    AUTO(drop_mem) struct peers *peers = TAKE(*pointer);

    if (!peers)
        return;
    peers_stop(peers);
    if (peers->has_thread)
        pthread_join(peers->thread, NULL);
    http_pool_drop(&peers->pool);
    free_members(peers->members, peers->count);
    table_clear(&peers->seen_ids[0], NULL);
    table_clear(&peers->seen_ids[1], NULL);
    config_drop(&peers->config);
    explicit_bzero(&peers->key, sizeof peers->key);
}

struct member_name peers_self(struct peers *peers)
{
    LOCKED(&peers->lock);
    return peers->self;
}

size_t peers_count(struct peers *peers)
{
    LOCKED(&peers->lock);
    return peers->count;
}

bool peers_are_unreachable(struct peers *peers)
{
    LOCKED(&peers->lock);
    return peers->isolated;
}

bool peers_coordinator(struct peers *peers, const char *key, struct member_name *out)
{
    const struct member *best = NULL;
    uint64_t hash = hash_of(key);

    LOCKED(&peers->lock);
    for (const struct member *member = peers->members; member < peers->members + peers->count;
         member++)
        if (!member->problem && (!best || score(member, hash) > score(best, hash)))
            best = member;
    if (!best || best->is_self || peers->isolated)
        return false;
    *out = best->name;
    return true;
}

static int compare_scores(const void *a, const void *b, void *key)
{
    uint64_t first = score(*(struct member *const *)a, *(uint64_t *)key);
    uint64_t second = score(*(struct member *const *)b, *(uint64_t *)key);

    return (first < second) - (first > second);
}

struct member_name *peers_list(struct peers *peers, const char *key, size_t limit, bool pushed_only,
                               size_t *count)
{
    uint64_t hash = hash_of(key);
    int64_t now = clock_ms();

    LOCKED(&peers->lock);
    AUTO(drop_mem) struct member **usable = xalloc((peers->count + 1) * sizeof(struct member *));

    *count = 0;
    for (struct member *member = peers->members; member < peers->members + peers->count; member++)
        if (!member->is_self && !member->problem && !peers->isolated &&
            (!pushed_only || member->has_pushed || now >= member->no_pushes_until))
            usable[(*count)++] = member;
    qsort_r(usable, *count, sizeof(struct member *), compare_scores, &hash);
    *count = MIN(*count, limit);

    struct member_name *names = xalloc((*count + 1) * sizeof *names);
    for (size_t i = 0; i < *count; i++)
        names[i] = usable[i]->name;
    return names;
}

bool peers_note_own_push(struct peers *peers)
{
    return !atomic_exchange(&peers->has_pushed, true);
}

struct call_limits peers_call_limits(struct peers *peers, bool one_of_many)
{
    LOCKED(&peers->lock);
    bool recently_answered = peers->answered_at && clock_ms() - peers->answered_at < RECENT;

    if (peers->timeouts)
        return (struct call_limits){ SHORT_WAIT, SHORT_WAIT };
    return (struct call_limits){ recently_answered && !one_of_many ? LONG_WAIT : COLD_CONNECT_WAIT,
                                 LONG_WAIT };
}

static void note_pushes(struct member *member, bool has_pushed)
{
    member->has_pushed |= has_pushed;
    member->no_pushes_until = clock_ms() + NO_PUSHES_LIFETIME;
}

void peers_note_answer(struct peers *peers, const char *name, bool has_pushed)
{
    LOCKED(&peers->lock);
    struct member *member = find(peers, name);

    peers->answered_at = clock_ms();
    peers->timeouts = 0;
    peers->time_lost = 0;
    peers->isolated = false;
    if (!member)
        return;
    if (member->problem)
        log_event(LOG_INFO, "peer is back", LOG_STR("peer", name));
    drop_str(&member->problem);
    member->contacted = true;
    member->failures = 0;
    note_pushes(member, has_pushed);
}

void peers_note_failure(struct peers *peers, const char *name, int64_t started,
                        const struct error *err)
{
    LOCKED(&peers->lock);
    struct member *member = find(peers, name);
    int64_t now = clock_ms();

    if (!member || member->is_self)
        return;
    /* A probe of a member that is down says nothing new about the network. */
    if (!member->problem && err->kind == ERR_TIMEOUT && peers->answered_at < started) {
        /* Calls that wait at the same time lose that time once. */
        peers->time_lost += now - MAX(started, peers->timed_out_at);
        peers->timed_out_at = now;
        peers->timeouts++;
        if (!peers->isolated && peers->timeouts > 1 && peers->time_lost >= ISOLATED_AFTER) {
            peers->isolated = true;
            log_event(LOG_WARN, "no peer answers; pulls go to the upstreams until one does",
                      LOG_ERR(err));
        }
    }
    if (!member->problem)
        log_event(LOG_WARN, "peer is down", LOG_STR("peer", name), LOG_ERR(err));
    drop_str(&member->problem);
    member->problem = xstrdup(error_message(err).text);
    member->contacted = true;
    member->probe_at = now + MIN((int64_t)TICK << MIN(member->failures, 5), LONGEST_PROBE_INTERVAL);
    member->failures++;
}

void peers_note_request(struct peers *peers, const char *name, bool has_pushed)
{
    LOCKED(&peers->lock);
    struct member *member = find(peers, name);

    /* That it can reach this server does not show that this server can reach it. */
    if (member) {
        member->probe_at = 0;
        note_pushes(member, has_pushed);
    } else {
        peers->refresh_at = MIN(peers->refresh_at, peers->refreshed_at + SECOND);
    }
}

struct member_status *peers_status(struct peers *peers, size_t *count)
{
    LOCKED(&peers->lock);
    struct member_status *list = xalloc((peers->count + 1) * sizeof *list);

    for (size_t i = 0; i < peers->count; i++) {
        const struct member *member = &peers->members[i];

        list[i] = (struct member_status){ member->name, member->is_self, member->contacted,
                                          member->problem };
        TEXT_COPY(list[i].problem, member->problem ?: "");
    }
    *count = peers->count;
    return list;
}
