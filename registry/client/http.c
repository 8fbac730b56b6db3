#include "registry/client/http.h"

#include <errno.h>
#include <openssl/sslerr.h>
#include <stdlib.h>
#include <string.h>

#include "common/file.h"
#include "common/meter.h"
#include "registry/client/connection.h"

#define HEADERS_MAX_SIZE (64 * KIB)

struct http_stream {
    struct http_pool *pool;
    struct connection *connection;
    struct curl_slist *request_headers;
    char peer[2 * sizeof(struct url_endpoint) + sizeof " through the proxy "];
    bool paused, done;
    CURLcode result;
    int64_t connected_at; /* 0 until the request can be sent */
    const struct http_upload *upload;
    uint64_t uploaded;

    int status;
    struct strings headers;
    size_t headers_size;
    bool has_headers;
    uint64_t length;

    char *target; /* the reader's buffer, during a read */
    size_t room;
    struct buf spill; /* what came with the headers, or did not fit */
    size_t spill_read;
};

static int on_connected(void *arg, UNUSED char *remote, UNUSED char *local, UNUSED int remote_port,
                        UNUSED int local_port)
{
    struct http_stream *stream = arg;

    stream->connected_at = clock_ms();
    return CURL_PREREQFUNC_OK;
}

static size_t on_upload(char *bytes, UNUSED size_t one, size_t size, void *arg)
{
    struct http_stream *stream = arg;
    const struct http_upload *upload = stream->upload;
    uint64_t offset = upload->offset + stream->uploaded;

    size = MIN(size, upload->length - stream->uploaded);
    if (size == 0)
        return 0;
    if (upload->read) {
        ssize_t count = upload->read(upload->arg, bytes, size);

        if (count < 1)
            return CURL_READFUNC_ABORT;
        size = (size_t)count;
    } else if (upload->bytes) {
        memcpy(bytes, (const char *)upload->bytes + offset, size);
    } else if (!file_read_at(upload->fd, bytes, size, offset)) {
        return CURL_READFUNC_ABORT;
    }
    stream->uploaded += size;
    stream->connected_at = clock_ms();
    return size;
}

/* libcurl starts again if a kept connection turns out to be closed. */
static int on_rewind(void *arg, curl_off_t offset, UNUSED int whence)
{
    struct http_stream *stream = arg;

    if (stream->upload->read && stream->uploaded != (uint64_t)offset)
        return CURL_SEEKFUNC_CANTSEEK;
    stream->uploaded = (uint64_t)offset;
    return CURL_SEEKFUNC_OK;
}

static size_t on_header(char *bytes, UNUSED size_t one, size_t size, void *arg)
{
    struct http_stream *stream = arg;

    if (stream->has_headers) /* a trailer */
        return size;
    stream->headers_size += size;
    if (stream->headers_size > HEADERS_MAX_SIZE)
        return 0;

    AUTO(drop_str) char *copy = must(strndup(bytes, size));
    const char *line = text_trim(copy);
    long status = 0;

    if (*line) {
        strings_add(&stream->headers, line);
        return size;
    }
    curl_easy_getinfo(stream->connection->easy, CURLINFO_RESPONSE_CODE, &status);
    stream->status = (int)status;
    stream->has_headers = status >= 200;
    if (!stream->has_headers)
        strings_drop(&stream->headers);
    return size;
}

static size_t on_body(char *bytes, UNUSED size_t one, size_t size, void *arg)
{
    struct http_stream *stream = arg;
    size_t fits = MIN(size, stream->room);

    if (fits > 0) {
        stream->target = mempcpy(stream->target, bytes, fits);
        stream->room -= fits;
    }
    if (fits < size)
        buf_add(&stream->spill, bytes + fits, size - fits);
    /* Pausing before the buffer is full avoids copying the overflow a second time. */
    if (stream->room < RECEIVE_SIZE && !stream->paused) {
        stream->paused = true;
        curl_easy_pause(stream->connection->easy, CURLPAUSE_RECV);
    }
    return size;
}

static void finish(struct http_stream *stream, CURLcode result)
{
    stream->done = true;
    stream->result = result;
}

/* Does what can be done without waiting. */
static void advance(struct http_stream *stream)
{
    struct connection *connection = stream->connection;
    CURLcode resumed = CURLE_OK;
    int running, queued;

    if (stream->paused) {
        stream->paused = false;
        resumed = curl_easy_pause(connection->easy, CURLPAUSE_CONT);
    }
    if (resumed != CURLE_OK) {
        finish(stream, resumed);
    } else if (curl_multi_perform(connection->multi, &running) != CURLM_OK) {
        finish(stream, CURLE_RECV_ERROR);
    } else if (!running) {
        const CURLMsg *message = curl_multi_info_read(connection->multi, &queued);

        finish(stream, message ? message->data.result : CURLE_RECV_ERROR);
    }
}

static bool await_socket(struct http_stream *stream, struct deadline deadline, struct error *err)
{
    if (!deadline_check(deadline, stream->peer, err))
        return false;

    int slice = dial_advance(&stream->connection->dial, deadline_slice(deadline));
    if (curl_multi_poll(stream->connection->multi, NULL, 0, slice, NULL))
        return fail(err, ERR_UPSTREAM, "cannot wait for %s", stream->peer);
    return true;
}

static const char *failure_detail(const struct http_stream *stream)
{
    const char *detail = stream->connection->detail;

    return *detail ? detail : curl_easy_strerror(stream->result);
}

static enum http_fault classify(const struct http_stream *stream)
{
    switch (stream->connection->tls_failure) {
    case SSL_R_WRONG_VERSION_NUMBER:
    case SSL_R_PACKET_LENGTH_TOO_LONG:
        return HTTP_FAULT_NOT_TLS;
    case SSL_R_CERTIFICATE_VERIFY_FAILED:
        return HTTP_FAULT_UNTRUSTED;
    case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_REVOKED:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN:
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
        return HTTP_FAULT_CLIENT_CERT;
    default:
        break;
    }
    switch (stream->result) {
    case CURLE_COULDNT_CONNECT:
        return stream->connection->dial.refused_address ? HTTP_FAULT_NOT_PUBLIC : HTTP_FAULT_OTHER;
    case CURLE_PEER_FAILED_VERIFICATION: /* libcurl checks the name after OpenSSL's handshake */
        return HTTP_FAULT_WRONG_NAME;
    case CURLE_SSL_CACERT_BADFILE:
        return HTTP_FAULT_UNTRUSTED;
    case CURLE_SSL_CERTPROBLEM:
        return HTTP_FAULT_CLIENT_CERT;
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_WEIRD_SERVER_REPLY:
        return HTTP_FAULT_NOT_HTTP;
    default:
        return HTTP_FAULT_OTHER;
    }
}

/* The status that an HTTP proxy itself gave, or 0. Outside a tunnel only 407 is sure to be its own,
 * but tinyproxy answers a wrong password with 401, which would look like a missing image. */
static long proxy_status(const struct http_stream *stream)
{
    const char *server = http_header(stream, "Server");
    long tunnel = 0;

    curl_easy_getinfo(stream->connection->easy, CURLINFO_HTTP_CONNECTCODE, &tunnel);
    if (tunnel != 0)
        return tunnel;
    if (stream->status == 407 || (server && text_after(server, "tinyproxy")) ||
        http_header(stream, "X-Squid-Error"))
        return stream->status;
    return 0;
}

/* Why the proxy will not serve us until something is reconfigured, or NULL. */
static const char *proxy_refusal(const struct http_stream *stream, const struct proxy *proxy)
{
    long status = proxy_status(stream), socks = 0;

    curl_easy_getinfo(stream->connection->easy, CURLINFO_PROXY_ERROR, &socks);
    if (status == 407)
        return proxy->username ? "refused the login (407)" : "requires a login (407)";
    if (status == 401 || socks == CURLPX_USER_REJECTED)
        return "refused the login";
    if (socks == CURLPX_NO_AUTH)
        return "requires a login";
    if (status == 403 || socks == CURLPX_REPLY_NOT_ALLOWED)
        return "forbids this destination";
    if (proxy->kind != PROXY_HTTPS || status != 0)
        return NULL;

    /* No tunnel was made, so any handshake was with the proxy. */
    enum http_fault fault = classify(stream);
    if (fault == HTTP_FAULT_NOT_TLS)
        return "speaks plain HTTP, but its URL says https";
    return http_fault_is_certificate(fault) ? "has a certificate that no `ca_file` vouches for"
                                            : NULL;
}

static bool check_proxy(const struct http_stream *stream, const struct http_request *request,
                        enum http_fault *fault, struct error *err)
{
    const struct proxy *proxy = &request->route.proxy;
    const char *refusal = proxy->kind ? proxy_refusal(stream, proxy) : NULL;

    if (!refusal)
        return true;
    *fault = HTTP_FAULT_PROXY;
    return fail(err, ERR_MISCONFIGURED, "cannot reach %s: the proxy %s %s", request->url->authority,
                url_endpoint(proxy->host, proxy->port).text, refusal);
}

static bool explain(const struct http_stream *stream, enum http_fault *fault, struct error *err)
{
    const char *peer = stream->peer, *detail = failure_detail(stream);

    if (stream->headers_size > HEADERS_MAX_SIZE)
        return fail(err, ERR_UPSTREAM, "%s sent more than %s of headers", peer,
                    human_size(HEADERS_MAX_SIZE).text);
    if (stream->result == CURLE_COULDNT_CONNECT && stream->connection->dial.shortage) {
        errno = stream->connection->dial.shortage;
        error_set_errno(err, "cannot open a socket to %s (raise the limit on open files)", peer);
        err->kind = ERR_BUSY;
        return false;
    }
    if (stream->result == CURLE_OPERATION_TIMEDOUT)
        return fail(err, ERR_TIMEOUT, "timed out connecting to %s", peer);
    if (stream->result == CURLE_OK)
        return fail(err, ERR_UPSTREAM, "%s hung up in the middle of its headers", peer);

    *fault = classify(stream);
    switch (*fault) {
    case HTTP_FAULT_NOT_TLS:
        return fail(err, ERR_MISCONFIGURED, "%s answered HTTPS in plain HTTP", peer);
    case HTTP_FAULT_UNTRUSTED:
    case HTTP_FAULT_WRONG_NAME:
        return fail(err, ERR_MISCONFIGURED, "the certificate of %s is not trusted (%s)", peer,
                    detail);
    case HTTP_FAULT_CLIENT_CERT:
        return fail(err, ERR_MISCONFIGURED, "%s needs a valid client certificate (%s)", peer,
                    detail);
    case HTTP_FAULT_NOT_PUBLIC:
        return fail(err, ERR_MISCONFIGURED, "%s is not at a public address", peer);
    default:
        return fail(err, ERR_UPSTREAM, "cannot reach %s: %s", peer, detail);
    }
}

static bool read_length(struct http_stream *stream, struct error *err)
{
    const char *value;
    uint64_t length;

    stream->length = SIZE_UNKNOWN;
    if (http_header(stream, "Transfer-Encoding"))
        return true;
    for (size_t cursor = 0; (value = http_header_next(stream, "Content-Length", &cursor));) {
        if (!text_to_number(value, &length) ||
            (stream->length != SIZE_UNKNOWN && stream->length != length))
            return fail(err, ERR_UPSTREAM, "%s sent a malformed Content-Length", stream->peer);
        stream->length = length;
    }
    return true;
}

static bool set_headers(struct http_stream *stream, const struct strings *headers,
                        struct error *err)
{
    for (size_t i = 0; i < headers->count; i++) {
        const char *line = headers->items[i];

        if (strpbrk(line, "\r\n"))
            return fail(err, ERR_INVALID, "a request header holds a line break");
        stream->request_headers = must(curl_slist_append(stream->request_headers, line));
    }
    curl_easy_setopt(stream->connection->easy, CURLOPT_HTTPHEADER, stream->request_headers);
    return true;
}

static void set_upload(struct http_stream *stream, const struct http_upload *upload)
{
    CURL *easy = stream->connection->easy;

    stream->upload = upload;
    /* Waiting for "100 Continue" would cost a round trip. */
    stream->request_headers = must(curl_slist_append(stream->request_headers, "Expect:"));
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, stream->request_headers);
    curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
    curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)upload->length);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, (long)MIN(upload->length, 256 * KIB));
    curl_easy_setopt(easy, CURLOPT_READFUNCTION, on_upload);
    curl_easy_setopt(easy, CURLOPT_READDATA, stream);
    curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, on_rewind);
    curl_easy_setopt(easy, CURLOPT_SEEKDATA, stream);
}

/* Sets every option that differs between requests, since the handle may have been used before. */
static bool start(struct http_stream *stream, const struct http_request *request, struct error *err)
{
    CURL *easy = stream->connection->easy;
    const struct proxy *proxy = &request->route.proxy;
    int64_t left = request->deadline.at - clock_ms();
    char *end = stpcpy(stream->peer, request->url->authority);

    if (proxy->kind)
        stpcpy(stpcpy(end, " through the proxy "), url_endpoint(proxy->host, proxy->port).text);
    if (!deadline_check(request->deadline, stream->peer, err) ||
        !set_headers(stream, &request->headers, err))
        return false;

    curl_easy_setopt(easy, CURLOPT_URL, request->url->text);
    curl_easy_setopt(easy, CURLOPT_HTTPGET, 1L);
    if (text_equal(request->method, "HEAD"))
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    if (request->body)
        curl_easy_setopt(easy, CURLOPT_COPYPOSTFIELDS, request->body);
    if (request->upload)
        set_upload(stream, request->upload);
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method);
    /* libcurl divides this time among a host's addresses, so that a dead one is skipped. */
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)MIN(left, MINUTE));
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, on_connected);
    curl_easy_setopt(easy, CURLOPT_PREREQDATA, stream);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, stream);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, stream);
    if (curl_multi_add_handle(stream->connection->multi, easy) != CURLM_OK)
        return fail(err, ERR_UPSTREAM, "cannot start a request to %s", stream->peer);
    return true;
}

static bool exchange(struct http_stream *stream, const struct http_request *request,
                     enum http_fault *fault, struct error *err)
{
    *fault = HTTP_FAULT_OTHER;
    stream->connection = connection_take(stream->pool, request, fault, err);
    if (!stream->connection || !start(stream, request, err))
        return false;
    for (advance(stream); !stream->has_headers && !stream->done; advance(stream)) {
        struct deadline deadline = request->deadline;

        if (request->header_timeout && stream->connected_at)
            deadline.at = stream->connected_at + request->header_timeout;
        if (!await_socket(stream, deadline, err))
            return false;
    }
    if (!check_proxy(stream, request, fault, err))
        return false;
    return stream->has_headers ? read_length(stream, err) : explain(stream, fault, err);
}

struct http_stream *http_open(struct http_pool *pool, const struct http_request *request,
                              enum http_fault *fault, struct error *err)
{
    AUTO(http_close) struct http_stream *stream = xalloc(sizeof *stream);
    enum http_fault unwanted;

    stream->pool = pool;
    meter_wait(PACE_UPSTREAM);
    return exchange(stream, request, fault ?: &unwanted, err) ? TAKE(stream) : NULL;
}

int http_status(const struct http_stream *stream)
{
    return stream->status;
}

uint64_t http_length(const struct http_stream *stream)
{
    return stream->length;
}

const char *http_header_next(const struct http_stream *stream, const char *name, size_t *cursor)
{
    while (*cursor < stream->headers.count) {
        const char *rest = text_after_nocase(stream->headers.items[(*cursor)++], name);

        if (rest && *rest == ':')
            return rest + 1 + strspn(rest + 1, " \t");
    }
    return NULL;
}

const char *http_header(const struct http_stream *stream, const char *name)
{
    return http_header_next(stream, name, &(size_t){ 0 });
}

static size_t read_spill(struct http_stream *stream, void *bytes, size_t size)
{
    size_t count = MIN(size, stream->spill.length - stream->spill_read);

    memcpy(bytes, stream->spill.data + stream->spill_read, count);
    stream->spill_read += count;
    if (stream->spill_read == stream->spill.length) {
        buf_drop(&stream->spill);
        stream->spill_read = 0;
    }
    return count;
}

/* Fills the buffer for as long as bytes come without waiting. */
static size_t receive(struct http_stream *stream, void *bytes, size_t size)
{
    stream->target = bytes;
    stream->room = size;
    for (size_t before = 0; stream->room != before && !stream->done;) {
        before = stream->room;
        advance(stream);
        if (stream->paused)
            break;
    }
    size -= stream->room;
    stream->target = NULL;
    stream->room = 0;
    return size;
}

ssize_t http_read(struct http_stream *stream, void *bytes, size_t size, struct deadline deadline,
                  struct error *err)
{
    if (stream->spill.length > 0)
        return (ssize_t)read_spill(stream, bytes, size);
    for (;;) {
        size_t count = receive(stream, bytes, size);

        if (count > 0 || (stream->done && stream->result == CURLE_OK))
            return (ssize_t)count;
        if (stream->done) {
            error_set(err, ERR_UPSTREAM, "the reply of %s was cut: %s", stream->peer,
                      failure_detail(stream));
            return -1;
        }
        if (!await_socket(stream, deadline, err))
            return -1;
    }
}

bool http_read_all(struct http_stream *stream, size_t limit, struct deadline deadline,
                   struct buf *out, struct error *err)
{
    char piece[16 * KIB];

    buf_add_str(out, "");
    for (size_t total = 0;;) {
        ssize_t count = http_read(stream, piece, sizeof piece, deadline, err);

        if (count <= 0)
            return count == 0;
        buf_add(out, piece, MIN((size_t)count, limit - total));
        total += (size_t)count;
        if (total > limit)
            return fail(err, ERR_TOO_LARGE, "the reply of %s is larger than %s", stream->peer,
                        human_size(limit).text);
    }
}

static void release_connection(struct http_stream *stream)
{
    AUTO(connection_drop) struct connection *connection = stream->connection;

    /* If the reader stopped at the last byte, libcurl needs one more step to see the end. */
    if (stream->has_headers && !stream->done)
        advance(stream);
    curl_multi_remove_handle(connection->multi, connection->easy);
    if (!stream->has_headers || !stream->done || stream->result != CURLE_OK)
        return;
    curl_easy_setopt(connection->easy, CURLOPT_HTTPHEADER, NULL);
    curl_easy_setopt(connection->easy, CURLOPT_POSTFIELDS, NULL);
    connection_keep(stream->pool, TAKE(connection));
}

void http_close(struct http_stream **stream)
{
    AUTO(drop_mem) struct http_stream *self = TAKE(*stream);

    if (!self)
        return;
    if (self->connection)
        release_connection(self);
    curl_slist_free_all(self->request_headers);
    strings_drop(&self->headers);
    buf_drop(&self->spill);
}
