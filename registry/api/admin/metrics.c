/* /metrics, in Prometheus's text format. All of it is in memory, so it answers while a disk hangs.
 * A label's values come from this file or from the config, never from a request. */
#include "common/metrics.h"

#include <inttypes.h>

#include "registry/api/admin/admin.h"

/* clang-format off */
static const struct {
    enum metric metric;
    const char *name, *labels, *help; /* without help, it continues the family above */
} counters[] = {
    { METRIC_BLOB_HITS,       "cache_requests_total", "kind=\"blob\",result=\"hit\"",
      "Requests for upstreams' content, by where the answer came from." },
    { METRIC_BLOB_MISSES,     "cache_requests_total", "kind=\"blob\",result=\"miss\"" },
    { METRIC_MANIFEST_HITS,   "cache_requests_total", "kind=\"manifest\",result=\"hit\"" },
    { METRIC_MANIFEST_MISSES, "cache_requests_total", "kind=\"manifest\",result=\"miss\"" },
    { METRIC_MANIFEST_STALE,  "cache_requests_total", "kind=\"manifest\",result=\"stale\"" },
    { METRIC_CACHED_BYTES_SERVED, "served_bytes_total", "origin=\"upstream\"",
      "Bytes of blobs and manifests sent to clients." },
    { METRIC_LOCAL_BYTES_SERVED,  "served_bytes_total", "origin=\"local\"" },
    { METRIC_BYTES_FETCHED,    "fetched_bytes_total", NULL, "Bytes received from upstreams." },
    { METRIC_BYTES_PUSHED,     "pushed_bytes_total", NULL, "Bytes of blobs received from clients." },
    { METRIC_PEER_BYTES_FETCHED, "peer_bytes_total", "direction=\"received\"",
      "Bytes of blobs passed between this server and its peers." },
    { METRIC_PEER_BYTES_SERVED,  "peer_bytes_total", "direction=\"sent\"" },
    { METRIC_RETRIES,          "retries_total", NULL, "Requests to upstreams that were repeated." },
    { METRIC_UNSTORED_STREAMS, "unstored_streams_total", NULL,
      "Blobs passed through to a client because they could not be stored." },
    { METRIC_EVICTIONS,        "evictions_total", NULL, "Blobs and manifests evicted for room." },
    { METRIC_BYTES_EVICTED,    "evicted_bytes_total", NULL, "Bytes evicted for room." },
    { METRIC_DAMAGED_BLOBS,    "damaged_blobs_total", NULL, "Stored files found to be damaged." },
    { METRIC_PLAIN_CONNECTIONS,      "connections_total", "transport=\"plain\"",
      "Connections accepted, by who encrypts them." },
    { METRIC_USER_TLS_CONNECTIONS,   "connections_total", "transport=\"user_tls\"" },
    { METRIC_KERNEL_TLS_CONNECTIONS, "connections_total", "transport=\"kernel_tls\"" },
    { METRIC_REFUSED_CONNECTIONS, "refused_connections_total", NULL,
      "Connections refused at limits.connections." },
};
/* clang-format on */

enum kind { KIND_OTHER, KIND_MANIFEST, KIND_BLOB, KIND_UPLOAD, KIND_LIST, KIND_COUNT };

static const char *const kind_names[] = { "other", "manifest", "blob", "upload", "list" };

/* The buckets range from a cached manifest to a multi-gigabyte layer on a slow link. */
static const double bounds[] = { 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800 };

static struct {
    _Atomic uint64_t buckets[LENGTH(bounds) + 1], microseconds;
    _Atomic uint64_t classes[4]; /* 2xx to 5xx */
} requests[KIND_COUNT];

static enum kind kind_of(enum path_kind path)
{
    switch (path) {
    case PATH_MANIFEST:
        return KIND_MANIFEST;
    case PATH_BLOB:
        return KIND_BLOB;
    case PATH_UPLOADS:
    case PATH_UPLOAD:
        return KIND_UPLOAD;
    case PATH_TAGS:
    case PATH_REFERRERS:
    case PATH_CATALOG:
        return KIND_LIST;
    default:
        return KIND_OTHER;
    }
}

void metrics_count_request(const struct request *request)
{
    enum kind kind = kind_of(request->path.kind);
    int64_t took = clock_us() - request->started;
    size_t bucket = 0;

    if (request->status < 200 || request->status > 599) /* it was never answered */
        return;
    while (bucket < LENGTH(bounds) && (double)took > bounds[bucket] * 1e6)
        bucket++;
    requests[kind].buckets[bucket]++;
    requests[kind].microseconds += (uint64_t)took;
    requests[kind].classes[request->status / 100 - 2]++;
}

static void add_family(struct buf *out, const char *name, const char *type, const char *help)
{
    buf_printf(out, "# HELP stowage_%s %s\n# TYPE stowage_%s %s\n", name, help, name, type);
}

static void add_sample(struct buf *out, const char *name, const char *labels, uint64_t value)
{
    if (labels)
        buf_printf(out, "stowage_%s{%s} %" PRIu64 "\n", name, labels, value);
    else
        buf_printf(out, "stowage_%s %" PRIu64 "\n", name, value);
}

static void add_gauge(struct buf *out, const char *name, uint64_t value, const char *help)
{
    add_family(out, name, "gauge", help);
    add_sample(out, name, NULL, value);
}

static void add_counters(struct buf *out)
{
    for (size_t i = 0; i < LENGTH(counters); i++) {
        if (counters[i].help)
            add_family(out, counters[i].name, "counter", counters[i].help);
        add_sample(out, counters[i].name, counters[i].labels, metric_value(counters[i].metric));
    }
}

static void add_waits(struct buf *out)
{
    add_family(out, "blob_wait_seconds_total", "counter",
               "Time that replies with blobs took, by what they were waiting for.");
    for (enum pace pace = 0; pace < PACE_COUNT; pace++)
        buf_printf(out, "stowage_blob_wait_seconds_total{cause=\"%s\"} %.6f\n", pace_names[pace],
                   (double)metric_value(METRIC_WAIT_UPSTREAM + pace) / 1e6);
}

static void add_histogram(struct buf *out, enum kind kind)
{
    const char *name = "stowage_request_duration_seconds", *route = kind_names[kind];
    uint64_t count = 0;

    for (size_t i = 0; i < LENGTH(bounds); i++) {
        count += requests[kind].buckets[i];
        buf_printf(out, "%s_bucket{route=\"%s\",le=\"%g\"} %" PRIu64 "\n", name, route, bounds[i],
                   count);
    }
    count += requests[kind].buckets[LENGTH(bounds)];
    buf_printf(out, "%s_bucket{route=\"%s\",le=\"+Inf\"} %" PRIu64 "\n", name, route, count);
    buf_printf(out, "%s_sum{route=\"%s\"} %.6f\n", name, route,
               (double)requests[kind].microseconds / 1e6);
    buf_printf(out, "%s_count{route=\"%s\"} %" PRIu64 "\n", name, route, count);
}

static void add_requests(struct buf *out)
{
    add_family(out, "requests_total", "counter", "Requests answered, by route and status class.");
    for (enum kind kind = 0; kind < KIND_COUNT; kind++)
        for (size_t i = 0; i < LENGTH(requests[kind].classes); i++)
            buf_printf(out, "stowage_requests_total{route=\"%s\",status=\"%zuxx\"} %" PRIu64 "\n",
                       kind_names[kind], i + 2, (uint64_t)requests[kind].classes[i]);
    add_family(out, "request_duration_seconds", "histogram",
               "Time from a request's first line to the last byte of its reply.");
    for (enum kind kind = 0; kind < KIND_COUNT; kind++)
        add_histogram(out, kind);
}

static void add_state(struct buf *out, struct api *api)
{
    struct store_usage disk = store_usage(cache_store(api->cache));
    size_t downloads;
    AUTO(drop_mem) UNUSED struct download_status *list = cache_downloads(api->cache, &downloads);

    add_family(out, "build_info", "gauge", "Always 1; the label has the version.");
    add_sample(out, "build_info", "version=\"" STOWAGE_VERSION "\"", 1);
    add_gauge(out, "start_time_seconds", (uint64_t)(api->started / SECOND),
              "When the server started, since 1970.");
    add_gauge(out, "downloads_in_flight", downloads, "Blobs being fetched from upstreams.");
    add_gauge(out, "open_connections", net_connection_count(api->net), "Clients' connections.");
    add_gauge(out, "max_connections", net_connection_limit(api->net), "How many may be open.");
    add_gauge(out, "disk_used_bytes", disk.used, "The data folder, with room promised to writes.");
    add_gauge(out, "disk_limit_bytes", disk.limit, "What the data folder may hold.");
    add_gauge(out, "disk_evictable_bytes", disk.evictable, "What is cached and not pinned.");
    add_gauge(out, "stored_blobs", disk.blobs, "Blobs and manifests in the data folder.");
    add_gauge(out, "certificate_expiry_timestamp_seconds",
              (uint64_t)MAX(net_certificate_expiry(api->net), 0),
              "When the server's certificate expires, since 1970.");
}

static void merge_health(struct upstream_health *sum, const struct upstream_health *one)
{
    /* Any client can request a matching host that does not exist, so one working host counts. */
    if (one->contacted || one->down || one->failing) {
        sum->failing =
            (one->failing || one->down) && (sum->failing || sum->down || !sum->contacted);
        sum->down = one->down && (sum->down || !sum->contacted);
        sum->contacted = true;
    }
    sum->login_refused |= one->login_refused;
    sum->requests += one->requests;
    sum->failures += one->failures;
    sum->failed_fetches += one->failed_fetches;
    sum->retry_at = MAX(sum->retry_at, one->retry_at);
    if (one->rate_limit_remaining >= 0 &&
        (sum->rate_limit_remaining < 0 || one->rate_limit_remaining < sum->rate_limit_remaining))
        sum->rate_limit_remaining = one->rate_limit_remaining;
    if (one->last_error_time > sum->last_error_time) {
        sum->last_error_time = one->last_error_time;
        sum->last_error = one->last_error;
        TEXT_COPY(sum->host, one->host);
    }
}

struct upstream_health *admin_upstream_health(const struct request *request)
{
    const struct config *config = request->config;
    AUTO(upstream_set_drop) struct upstream_set *set = cache_upstreams(request->api->cache);
    struct upstream_health *sums = xresize(NULL, config->upstream_count, sizeof *sums);
    size_t count;
    AUTO(drop_mem) struct upstream_health *hosts = upstream_set_health(set, &count);

    for (size_t i = 0; i < config->upstream_count; i++)
        sums[i] = (struct upstream_health){ .rate_limit_remaining = -1 };
    for (size_t i = 0; i < count; i++) {
        const struct config_upstream *entry = config_find_upstream(config, hosts[i].host);

        if (entry) /* a reload may have come between the request and now */
            merge_health(&sums[entry - config->upstreams], &hosts[i]);
    }
    return sums;
}

static void add_upstreams(struct buf *out, const struct request *request)
{
    static const struct {
        const char *name, *type, *help;
    } families[] = {
        { "upstream_up", "gauge", "0 if pulls from the upstream fail, whoever asks." },
        { "upstream_requests_total", "counter", "Requests to the upstream." },
        { "upstream_failures_total", "counter", "Requests to the upstream that failed." },
        { "upstream_failed_fetches_total", "counter",
          "Manifests and blobs that could not be fetched, through no fault of the client." },
        { "upstream_rate_limit_remaining", "gauge", "Pulls left, if the upstream says." },
    };
    AUTO(drop_mem) struct upstream_health *health = admin_upstream_health(request);

    for (size_t family = 0; family < LENGTH(families); family++) {
        add_family(out, families[family].name, families[family].type, families[family].help);
        for (size_t i = 0; i < request->config->upstream_count; i++) {
            int64_t values[] = { upstream_health_is_good(&health[i]), (int64_t)health[i].requests,
                                 (int64_t)health[i].failures, (int64_t)health[i].failed_fetches,
                                 health[i].rate_limit_remaining };
            AUTO(buf_drop) struct buf label = { 0 };

            buf_add_str(&label, "upstream=");
            quote_encode(&label, request->config->upstreams[i].name);
            if (values[family] >= 0)
                add_sample(out, families[family].name, label.data, (uint64_t)values[family]);
        }
    }
}

static void add_peers(struct buf *out, struct peers *peers)
{
    size_t count = 0, down = 0;
    AUTO(drop_mem) struct member_status *members = peers ? peers_status(peers, &count) : NULL;

    for (size_t i = 0; i < count; i++)
        down += members[i].down;
    add_gauge(out, "peer_members", count,
              "Members of the fleet, this server included; 0 without peers.");
    add_gauge(out, "peer_members_down", down,
              "Members that did not answer when they were last asked.");
}

bool serve_metrics(struct request *request, UNUSED struct error *err)
{
    struct buf out = { 0 };

    add_state(&out, request->api);
    add_counters(&out);
    add_waits(&out);
    add_upstreams(&out, request);
    add_peers(&out, cache_peers(request->api->cache));
    add_requests(&out);
    return reply_buf(request, MHD_HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &out);
}
