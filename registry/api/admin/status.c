/* The figures that the status page polls. */
#include "common/metrics.h"
#include "registry/api/admin/admin.h"
#include "storage/savings.h"

#define MAX_DOWNLOADS 1000

json_t *json_count(uint64_t count)
{
    return count > INT64_MAX ? json_null() : json_integer((json_int_t)count);
}

static json_t *json_metric(enum metric metric)
{
    return json_count(metric_value(metric));
}

static json_t *describe_savings(const struct request *request)
{
    struct savings total = store_savings(request_store(request));
    uint64_t saved = total.served - MIN(total.served, total.fetched);

    /* clang-format off */
    return json_pack("{so so so so so}",
        "since", json_time(total.since),
        "served", json_count(total.served),
        "fetched", json_count(total.fetched),
        "saved", json_count(saved),
        "hit_rate", total.served ? json_real((double)saved / (double)total.served) : json_null());
    /* clang-format on */
}

static json_t *describe_download(const struct download_status *download, bool for_operator)
{
    bool has_end = download->size != SIZE_UNKNOWN && download->rate;
    uint64_t left = download->size - MIN(download->size, download->arrived);

    /* clang-format off */
    return json_pack("{ss ss so so si so so so ss so ss}",
        "repository", repo_text(&download->repo).text,
        "digest", digest_text(&download->digest).text,
        "size", json_count(download->size),
        "arrived", json_count(download->arrived),
        "clients", (int)download->clients,
        "rate", json_count(download->rate),
        "seconds_left", has_end ? json_count(howmany(left, download->rate)) : json_null(),
        "started", json_time(clock_wall_ms() - download->age),
        "source", source_names[download->source],
        "source_name", json_text(for_operator || download->source != SOURCE_PEER ? download->source_name : NULL),
        "pace", pace_names[download->pace]);
    /* clang-format on */
}

static void add_downloads(json_t *status, const struct request *request)
{
    size_t count;
    AUTO(drop_mem) struct download_status *all = cache_downloads(request->api->cache, &count);
    bool for_operator = operator_is_caller(request);
    uint64_t visible = 0, rate = 0, clients = 0;
    json_t *list = json_array();

    for (const struct download_status *download = all; download < all + count; download++) {
        if (!admin_may_see(request, &download->repo))
            continue;
        rate += download->rate;
        clients += download->clients;
        if (++visible <= MAX_DOWNLOADS)
            json_array_append_new(list, describe_download(download, for_operator));
    }
    json_object_set_new(status, "downloads", list);
    json_object_set_new(status, "download_totals",
                        json_pack("{so so so}", "count", json_count(visible), "rate",
                                  json_count(rate), "clients", json_count(clients)));
}

/* The error may name any repository of its host, so it requires the right to all of them. */
static bool may_read_error(const struct request *request, const struct upstream_health *health)
{
    struct repo every = { .name = "*" };

    TEXT_COPY(every.host, health->host);
    return health->last_error_time &&
           (operator_is_caller(request) || admin_may_see(request, &every));
}

static const char *state_of(const struct upstream_health *health)
{
    if (health->login_refused)
        return "login refused";
    if (health->retry_at > clock_ms())
        return "limited";
    if (health->down || health->failing)
        return health->down ? "down" : "failing";
    return health->contacted ? "up" : "unused";
}

static json_t *describe_upstreams(const struct request *request)
{
    AUTO(drop_mem) struct upstream_health *all = admin_upstream_health(request);
    json_t *list = json_array();

    for (size_t i = 0; i < request->config->upstream_count; i++) {
        const struct upstream_health *health = &all[i];

        /* clang-format off */
        json_array_append_new(list, json_pack("{ss ss so so so so so}",
            "name", request->config->upstreams[i].name,
            "state", state_of(health),
            "requests", json_count(health->requests),
            "failures", json_count(health->failures),
            "rate_limit_remaining", json_count((uint64_t)health->rate_limit_remaining),
            "last_error_time", json_time(health->last_error_time),
            "last_error", json_text(may_read_error(request, health) ? error_message(&health->last_error).text
                                                                    : NULL)));
        /* clang-format on */
    }
    return list;
}

/* NULL without a fleet. Addresses and failures are for operators alone. */
static json_t *describe_peers(const struct request *request)
{
    struct peers *peers = cache_peers(request->api->cache);
    size_t count, down = 0;

    if (!peers)
        return NULL;

    AUTO(drop_mem) struct member_status *members = peers_status(peers, &count);
    json_t *list = operator_is_caller(request) ? json_array() : NULL;

    for (const struct member_status *member = members; member < members + count; member++) {
        down += member->down;
        if (list)
            json_array_append_new(
                list, json_pack("{ss ss so}", "address", member->name.text, "state",
                                member->is_self     ? "self"
                                : member->down      ? "down"
                                : member->contacted ? "up"
                                                    : "unused",
                                "problem", json_text(member->down ? member->problem : NULL)));
    }
    return json_pack("{so so so so so*}", "count", json_count(count), "down", json_count(down),
                     "received", json_metric(METRIC_PEER_BYTES_FETCHED), "sent",
                     json_metric(METRIC_PEER_BYTES_SERVED), "members", list);
}

bool serve_status(struct request *request, UNUSED struct error *err)
{
    /* This may wait, and may find members down, so it comes before any figure is read. */
    activity_ask_members(request->api->fleet.activity);

    struct store_usage disk = store_usage(request_store(request));

    /* clang-format off */
    json_t *status = json_pack(
        "{ss so so si s{so so so so} s{so so} s{so so so} so so so*}",
        "version", STOWAGE_VERSION,
        "started", json_time(request->api->started),
        "now", json_time(clock_wall_ms()),
        "connections", (int)net_connection_count(request->api->net),
        "bytes",
            "served_upstream", json_metric(METRIC_CACHED_BYTES_SERVED),
            "served_local", json_metric(METRIC_LOCAL_BYTES_SERVED),
            "fetched", json_metric(METRIC_BYTES_FETCHED),
            "pushed", json_metric(METRIC_BYTES_PUSHED),
        "blobs",
            "hits", json_metric(METRIC_BLOB_HITS),
            "misses", json_metric(METRIC_BLOB_MISSES),
        "disk",
            "used", json_count(disk.used),
            "limit", json_count(disk.limit),
            "evictable", json_count(disk.evictable),
        "savings", describe_savings(request),
        "upstreams", describe_upstreams(request),
        "peers", describe_peers(request));
    /* clang-format on */

    add_downloads(status, request);
    admin_add_activity(status, request);
    reply_header(request, "Cache-Control", "no-store");
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, status);
}
