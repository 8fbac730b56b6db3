#include "registry/client/connection.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#include "common/file.h"
#include "registry/client/address.h"
#include "registry/client/resolver.h"

#define MAX_IDLE 32
#define IDLE_LIFETIME (30 * SECOND)
#define DNS_MAX_WAIT 500 /* before the last known addresses are used instead */
#define ROOTS_MAX_SIZE (4 * MIB)

TAILQ_HEAD(connections, connection);

struct http_pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct connections idle; /* the most recently used first */
    size_t idle_count;
    bool reaping, closing;
    pthread_t reaper;
};

void http_global_init(void)
{
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        abort();
}

struct http_pool *http_pool_new(void)
{
    struct http_pool *pool = xalloc(sizeof *pool);

    TAILQ_INIT(&pool->idle);
    return pool;
}

void connection_drop(struct connection **connection)
{
    AUTO(drop_mem) struct connection *self = TAKE(*connection);

    if (!self)
        return;
    curl_easy_cleanup(self->easy);
    curl_multi_cleanup(self->multi);
    curl_slist_free_all(self->addresses);
    curl_slist_free_all(self->connect_to);
}

static struct connection *unlink_idle(struct http_pool *pool, struct connection *connection)
{
    TAILQ_REMOVE(&pool->idle, connection, link);
    pool->idle_count--;
    return connection;
}

/* Waits until a connection is due to be closed. NULL once the pool is closing and empty. */
static struct connection *await_expired(struct http_pool *pool)
{
    LOCKED(&pool->lock);
    for (;;) {
        struct connection *oldest = TAILQ_LAST(&pool->idle, connections);
        int64_t now = clock_ms(), due = (oldest ? oldest->idle_since : now) + IDLE_LIFETIME;

        if (oldest && (pool->closing || pool->idle_count > MAX_IDLE || now >= due))
            return unlink_idle(pool, oldest);
        if (pool->closing)
            return NULL;
        cond_wait_until(&pool->changed, &pool->lock, due);
    }
}

static void reap(void *pool)
{
    for (struct connection *expired; (expired = await_expired(pool));)
        connection_drop(&expired);
}

void http_pool_drop(struct http_pool **pool)
{
    AUTO(drop_mem) struct http_pool *self = TAKE(*pool);

    if (!self || !self->reaping)
        return;
    {
        LOCKED(&self->lock);
        self->closing = true;
        pthread_cond_signal(&self->changed);
    }
    pthread_join(self->reaper, NULL);
}

void connection_keep(struct http_pool *pool, struct connection *connection)
{
    struct error ignored;

    LOCKED(&pool->lock);
    if (!pool->reaping)
        pool->reaping = thread_start(&pool->reaper, "http-pool", reap, pool, &ignored);
    if (!pool->reaping) {
        connection_drop(&connection);
        return;
    }
    connection->idle_since = clock_ms();
    TAILQ_INSERT_HEAD(&pool->idle, connection, link);
    if (++pool->idle_count > MAX_IDLE)
        pthread_cond_signal(&pool->changed);
}

static struct connection *take_idle(struct http_pool *pool, const struct digest *identity)
{
    struct connection *connection;

    LOCKED(&pool->lock);
    TAILQ_FOREACH (connection, &pool->idle, link)
        if (digest_equal(&connection->identity, identity))
            return unlink_idle(pool, connection);
    return NULL;
}

/* Hashes every setting that affects which server a connection reaches and how it is verified. */
static struct digest identity_of(const struct http_request *request)
{
    const struct http_route *route = &request->route;
    const struct proxy *proxy = &route->proxy;
    const unsigned numbers[] = { request->url->secure, route->public_only, route->skip_verify,
                                 route->only_ca_file,  proxy->kind,        proxy->port };
    const char *texts[] = { request->url->authority, proxy->host,    proxy->username,
                            proxy->password,         route->ca_file, route->client_cert,
                            route->client_key };
    AUTO(hasher_drop) struct hasher *hasher = hasher_new(DIGEST_SHA256);

    hasher_add(hasher, numbers, sizeof numbers);
    for (size_t i = 0; i < LENGTH(texts); i++)
        hasher_add(hasher, texts[i] ? texts[i] : "", texts[i] ? strlen(texts[i]) + 1 : 1);
    for (size_t i = 0; route->addresses && i < route->addresses->count; i++)
        hasher_add(hasher, route->addresses->items[i], strlen(route->addresses->items[i]) + 1);
    return hasher_result(hasher);
}

static STACK_OF(X509) * system_roots;

/* Parsing the system's bundle takes about a megabyte, so all connections share one copy. */
static void load_system_roots(void)
{
    X509_STORE *store = must(X509_STORE_new());

    X509_STORE_set_default_paths(store);
    system_roots = must(X509_STORE_get1_all_certs(store));
    X509_STORE_free(store);
}

/* libcurl has one code for most TLS failures, so OpenSSL's own is taken as they happen. */
static void note_tls_failure(const SSL *ssl, int where, int value)
{
    struct connection *self = SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl));

    if (where == SSL_CB_READ_ALERT && value >> 8 == SSL3_AL_FATAL)
        self->tls_failure = SSL_AD_REASON_OFFSET + (value & 0xff);
    else if (where == SSL_CB_CONNECT_EXIT && ERR_GET_LIB(ERR_peek_error()) == ERR_LIB_SSL)
        self->tls_failure = ERR_GET_REASON(ERR_peek_error());
}

static CURLcode watch_tls(UNUSED CURL *easy, void *context, void *connection)
{
    SSL_CTX_set_app_data(context, connection);
    SSL_CTX_set_info_callback(context, note_tls_failure);
    return CURLE_OK;
}

static CURLcode add_system_roots(CURL *easy, void *context, void *connection)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_system_roots);
    for (int i = 0; i < sk_X509_num(system_roots); i++)
        X509_STORE_add_cert(SSL_CTX_get_cert_store(context), sk_X509_value(system_roots, i));
    SSL_CTX_set_default_verify_dir(context);
    return watch_tls(easy, context, connection);
}

static bool set_trust(struct connection *self, const struct http_route *route, struct error *err)
{
    bool verifies = !route->skip_verify || route->proxy.kind == PROXY_HTTPS;
    AUTO(buf_drop) struct buf roots = { 0 };

    if (route->ca_file && !file_read_text(route->ca_file, ROOTS_MAX_SIZE, &roots, err))
        return fail_wrapped(err, ERR_MISCONFIGURED, "cannot load the CA certificates: %s",
                            err->cause);

    struct curl_blob blob = { roots.data, roots.length, CURL_BLOB_COPY };
    curl_easy_setopt(self->easy, CURLOPT_CAINFO, NULL);
    curl_easy_setopt(self->easy, CURLOPT_CAPATH, NULL);
    curl_easy_setopt(self->easy, CURLOPT_CAINFO_BLOB, roots.length ? &blob : NULL);
    curl_easy_setopt(self->easy, CURLOPT_PROXY_CAINFO, NULL);
    curl_easy_setopt(self->easy, CURLOPT_PROXY_CAPATH, NULL);
    curl_easy_setopt(self->easy, CURLOPT_PROXY_CAINFO_BLOB, roots.length ? &blob : NULL);
    curl_easy_setopt(self->easy, CURLOPT_SSL_CTX_FUNCTION,
                     verifies && !route->only_ca_file ? add_system_roots : watch_tls);
    curl_easy_setopt(self->easy, CURLOPT_SSL_CTX_DATA, self);
    curl_easy_setopt(self->easy, CURLOPT_SSLVERSION, (long)CURL_SSLVERSION_TLSv1_2);
    curl_easy_setopt(self->easy, CURLOPT_SSL_VERIFYPEER, route->skip_verify ? 0L : 1L);
    curl_easy_setopt(self->easy, CURLOPT_SSL_VERIFYHOST, route->skip_verify ? 0L : 2L);
    curl_easy_setopt(self->easy, CURLOPT_SSLCERT, route->client_cert);
    curl_easy_setopt(self->easy, CURLOPT_SSLKEY, route->client_key);
    curl_easy_setopt(self->easy, CURLOPT_KEYPASSWD, ""); /* never prompt for one */
    return true;
}

static void set_proxy(CURL *easy, const struct proxy *proxy)
{
    /* socks5h has the proxy resolve names, as Go does for either spelling. */
    static const char *const schemes[] = {
        [PROXY_HTTP] = "http", [PROXY_HTTPS] = "https", [PROXY_SOCKS5] = "socks5h"
    };
    AUTO(drop_str) char *url = NULL;

    if (proxy->kind)
        url = xformat("%s://%s", schemes[proxy->kind], url_endpoint(proxy->host, proxy->port).text);
    /* Empty strings, because with NULL libcurl would consult the environment. */
    curl_easy_setopt(easy, CURLOPT_PROXY, url ? url : "");
    curl_easy_setopt(easy, CURLOPT_NOPROXY, "");
    curl_easy_setopt(easy, CURLOPT_PROXYUSERNAME, proxy->username);
    curl_easy_setopt(easy, CURLOPT_PROXYPASSWORD, proxy->password);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
}

static struct connection *connection_new(const struct http_request *request, struct error *err)
{
    const struct http_route *route = &request->route;
    AUTO(connection_drop) struct connection *self = xalloc(sizeof *self);

    self->multi = must(curl_multi_init());
    self->easy = must(curl_easy_init());
    curl_multi_setopt(self->multi, CURLMOPT_MAXCONNECTS, 1L);
    curl_easy_setopt(self->easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(self->easy, CURLOPT_ERRORBUFFER, self->detail);
    curl_easy_setopt(self->easy, CURLOPT_USERAGENT, "stowage/" STOWAGE_VERSION);
    curl_easy_setopt(self->easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(self->easy, CURLOPT_HTTP_CONTENT_DECODING, 0L);
    curl_easy_setopt(self->easy, CURLOPT_BUFFERSIZE, (long)RECEIVE_SIZE);
    dial_attach(&self->dial, self->easy, route->public_only && !route->proxy.kind);
    set_proxy(self->easy, &route->proxy);
    if ((request->url->secure || route->proxy.kind == PROXY_HTTPS) && !set_trust(self, route, err))
        return NULL;
    return TAKE(self);
}

static void set_list(CURL *easy, CURLoption option, struct curl_slist **list, const char *entry)
{
    curl_slist_free_all(*list);
    *list = must(curl_slist_append(NULL, entry));
    curl_easy_setopt(easy, option, *list);
}

static void set_addresses(struct connection *self, const char *host, uint16_t port,
                          const struct strings *addresses)
{
    AUTO(buf_drop) struct buf entry = { 0 };
    AUTO(strings_drop) struct strings order = { 0 };

    dial_plan(&self->dial, addresses, &order);
    if (strchr(host, ':')) /* libcurl's syntax has no room for an IPv6 address as the name */
        return;
    buf_printf(&entry, "%s:%u", host, port);
    for (size_t i = 0; i < order.count; i++)
        buf_printf(&entry, strchr(order.items[i], ':') ? "%c[%s]" : "%c%s", i ? ',' : ':',
                   order.items[i]);
    set_list(self->easy, CURLOPT_RESOLVE, &self->addresses, entry.data);
}

static bool look_up(struct connection *self, const char *host, uint16_t port, int64_t max_wait,
                    struct deadline deadline, struct error *err)
{
    AUTO(strings_drop) struct strings found = { 0 };

    if (!resolver_find(host, max_wait, deadline, &found, err))
        return false;
    set_addresses(self, host, port, &found);
    return true;
}

/* A proxy connects for us, so we can only refuse names that resolve to private addresses here. A
 * name that does not resolve is allowed, because behind a proxy often none does. */
static bool looks_public(const char *host, int64_t max_wait, struct deadline deadline)
{
    AUTO(strings_drop) struct strings found = { 0 };
    struct address address;
    struct error ignored;

    if (!address_parse(host, &address) && !name_may_be_public(host))
        return false;
    resolver_find(host, max_wait, deadline_within(deadline, max_wait), &found, &ignored);
    for (size_t i = 0; i < found.count; i++)
        if (!address_parse(found.items[i], &address) || !address_is_public(&address))
            return false;
    return true;
}

static bool aim(struct connection *self, const struct http_request *request, int64_t max_wait,
                enum http_fault *fault, struct error *err)
{
    const struct http_route *route = &request->route;
    const struct url *url = request->url;
    bool fixed = route->addresses && route->addresses->count;

    if (!route->proxy.kind && !fixed) {
        if (look_up(self, url->host, url->port, max_wait, request->deadline, err))
            return true;
        *fault = HTTP_FAULT_DNS;
        return false;
    }
    if (!route->proxy.kind) {
        set_addresses(self, url->host, url->port, route->addresses);
        return true;
    }

    const char *asked = fixed ? route->addresses->items[0] : url->host;
    if (route->public_only && !looks_public(asked, max_wait, request->deadline)) {
        *fault = HTTP_FAULT_NOT_PUBLIC;
        return fail(err, ERR_MISCONFIGURED, "%s is not at a public address", url->authority);
    }
    if (fixed) {
        AUTO(drop_str) char *entry = xformat("::%s", url_endpoint(asked, url->port).text);

        set_list(self->easy, CURLOPT_CONNECT_TO, &self->connect_to, entry);
    }
    return look_up(self, route->proxy.host, route->proxy.port, max_wait, request->deadline, err) ||
           fail_context(err, "reaching the proxy");
}

struct connection *connection_take(struct http_pool *pool, const struct http_request *request,
                                   enum http_fault *fault, struct error *err)
{
    struct digest identity = identity_of(request);
    AUTO(connection_drop) struct connection *self = take_idle(pool, &identity);
    /* An open connection needs addresses only if it turns out to be closed, so do not wait. */
    int64_t max_wait = self ? 0 : DNS_MAX_WAIT;

    if (!self)
        self = connection_new(request, err);
    if (!self || !aim(self, request, max_wait, fault, err))
        return NULL;
    self->identity = identity;
    self->tls_failure = 0;
    self->detail[0] = '\0';
    return TAKE(self);
}
