#include "registry/cli/client.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/encoding.h"
#include "registry/client/address.h"
#include "registry/origin/upstream/upstream.h"

#define DEFAULT_SERVER "http://127.0.0.1:5000"
#define DEFAULT_TIMEOUT MINUTE
#define MAX_REPLY_SIZE (16 * MIB)
#define MAX_ERROR_SIZE (64 * KIB)

static const char *variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

char *make_printable(char *text)
{
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) /* the C1 controls, in UTF-8 */
            at[0] = at[1] = '?';
        else if (*at < ' ' || *at == 0x7f)
            *at = '?';
    }
    return text;
}

/* jansson bounds the depth. */
static void make_values_printable(json_t *value) /* NOLINT(misc-no-recursion) */
{
    if (json_is_string(value)) {
        AUTO(drop_str) char *text = xstrdup(json_string_value(value));

        json_string_set(value, make_printable(text));
    }
    for (size_t i = 0; i < json_array_size(value); i++)
        make_values_printable(json_array_get(value, i));
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        make_values_printable(json_object_iter_value(at));
}

static json_t *parse_object(const char *bytes, size_t length)
{
    json_auto_t *value = json_decode(bytes, length, 0, NULL);

    make_values_printable(value);
    return json_is_object(value) ? TAKE(value) : NULL;
}

static bool parse_server(struct client *client, struct error *err)
{
    const char *server = client->server;
    bool wants_tls = client->ca_file || variable("STOWAGE_CLIENT_CERT");
    AUTO(drop_str) char *prefixed = xformat("%s://%s", wants_tls ? "https" : "http", server);
    const char *text = strstr(server, "://") ? server : prefixed;

    if (strchr(server, '@'))
        return fail(err, ERR_INVALID,
                    "the server's URL must not hold a login" FIX
                    "set STOWAGE_USER and STOWAGE_PASSWORD");
    if (!url_parse(NULL, text, &client->url, err) || !text_equal(url_target(&client->url), "/"))
        return fail(err, ERR_INVALID,
                    "--server or STOWAGE_SERVER must be HOST:PORT, or an http or https URL "
                    "without a path, such as " DEFAULT_SERVER);
    client->origin =
        xformat("%s://%s", client->url.secure ? "https" : "http", client->url.authority);
    return true;
}

static bool is_on_this_machine(const struct client *client, const struct config *own)
{
    const char *host = client->url.host;
    struct address address;

    return text_equal(host, "localhost") || text_equal(host, own->listen_host) ||
           (address_parse(host, &address) && address_is_loopback(&address));
}

char *client_own_server(const struct config *config)
{
    const char *host = config->listen_host;

    if (!host || text_equal(host, "0.0.0.0"))
        host = "127.0.0.1";
    else if (text_equal(host, "::"))
        host = "::1";
    return xformat("http://%s", url_endpoint(host, config->listen_port).text);
}

bool client_open(struct client *client, struct error *err)
{
    /* The settings of this machine's server. A command also works if it cannot read them. */
    struct error ignored;
    AUTO(config_drop) struct config *own = config_load(&(struct config_source){ 0 }, &ignored);

    upstream_global_init();
    client->own_server = own && own->listen_port ? client_own_server(own) : NULL;
    client->server = client->server ?: variable("STOWAGE_SERVER") ?: client->own_server ?: DEFAULT_SERVER;
    client->ca_file = client->ca_file ?: variable("STOWAGE_CA");
    client->timeout = DEFAULT_TIMEOUT;
    client->pool = http_pool_new();

    if (client->ca_file && access(client->ca_file, R_OK) < 0)
        return fail_errno(err, "reading the CA file %s", client->ca_file);
    if (!variable("STOWAGE_USER") != !variable("STOWAGE_PASSWORD"))
        return fail(err, ERR_INVALID, "set both STOWAGE_USER and STOWAGE_PASSWORD, or neither");
    if (!variable("STOWAGE_CLIENT_CERT") != !variable("STOWAGE_CLIENT_KEY"))
        return fail(err, ERR_INVALID,
                    "set both STOWAGE_CLIENT_CERT and STOWAGE_CLIENT_KEY, or neither");
    if (!parse_server(client, err))
        return false;
    client->is_local_admin = own && !variable("STOWAGE_USER") && !variable("STOWAGE_CLIENT_CERT") &&
                             is_on_this_machine(client, own) &&
                             admin_key_load(own, false, &client->admin_key, &ignored);
    return true;
}

void client_drop(struct client *client)
{
    http_pool_drop(&client->pool);
    url_drop(&client->url);
    drop_str(&client->origin);
    drop_str(&client->own_server);
}

struct deadline client_deadline(const struct client *client)
{
    return (struct deadline){ clock_ms() + client->timeout, client->stop };
}

bool client_is_unusable(const struct client *client, const struct error *err)
{
    return client->status == 0 || err->kind == ERR_UNAUTHORIZED;
}

static void add_admin_token(const struct client *client, struct strings *headers)
{
    AUTO(drop_str) char *token = admin_token_seal(&client->admin_key, client->url.port);
    AUTO(drop_str) char *header = xformat(ADMIN_HEADER ": %s", token);

    strings_add(headers, header);
}

static void add_login(struct strings *headers)
{
    const char *user = variable("STOWAGE_USER"), *password = variable("STOWAGE_PASSWORD");

    if (!user || !password)
        return;

    AUTO(drop_secret) char *pair = xformat("%s:%s", user, password);
    AUTO(buf_drop) struct buf header = { 0 };

    buf_add_str(&header, "Authorization: Basic ");
    base64_encode(&header, pair, strlen(pair));
    strings_add(headers, header.data);
}

static bool explain_no_reply(const struct client *client, struct error *err)
{
    const char *fix = "is stowage serve running there? Name another server with --server or "
                      "STOWAGE_SERVER";

    if (http_fault_is_certificate(client->fault))
        fix = "pass its CA with --ca FILE (tls/ca.crt in its data folder), and call it by a name "
              "that its certificate has (tls.names)";
    else if (client->fault == HTTP_FAULT_CLIENT_CERT)
        fix = "check STOWAGE_CLIENT_CERT and STOWAGE_CLIENT_KEY";
    else if (client->fault == HTTP_FAULT_NOT_TLS)
        fix = "Stowage takes both on one port, so check the port, or write http://";
    else if (client->fault == HTTP_FAULT_NOT_HTTP && !client->url.secure)
        fix = "check the port, or write https://";
    error_wrap(err, err->kind, "%s" FIX "%s", err->cause, fix);
    make_printable(err->cause);
    return false;
}

static bool not_stowage(const struct client *client, struct error *err)
{
    return fail(err, ERR_UPSTREAM,
                "%s does not answer as Stowage does (HTTP %d)" FIX
                "check --server or STOWAGE_SERVER",
                client->origin, client->status);
}

static bool explain_refusal(const struct client *client, struct http_stream *stream,
                            struct error *err)
{
    AUTO(buf_drop) struct buf body = { 0 };

    http_read_all(stream, MAX_ERROR_SIZE, client_deadline(client), &body, err);

    json_auto_t *reply = parse_object(body.data, body.length);
    const char *message =
        json_member(json_array_get(json_object_get(reply, "errors"), 0), "message");

    if (client->status == 401)
        return fail(
            err, ERR_UNAUTHORIZED, "%s" FIX "%s STOWAGE_USER and STOWAGE_PASSWORD%s",
            message ?: "the server asks for a login", variable("STOWAGE_USER") ? "check" : "set",
            variable("STOWAGE_USER") ? ""
                                     : ", or run this beside the server, with its STOWAGE_CONFIG "
                                       "or STOWAGE_DATA_DIR and the right to read its data folder");
    if (!message)
        return not_stowage(client, err);
    if (client->status == 403 && strstr(message, "tls.client_auth"))
        return fail(err, ERR_UNAUTHORIZED,
                    "the server takes only clients with a certificate (tls.client_auth)" FIX
                    "set STOWAGE_CLIENT_CERT and STOWAGE_CLIENT_KEY, and use --server https://%s",
                    url_endpoint(client->url.host, client->url.port).text);
    if (client->status == 403 && !client->url.secure && strstr(message, "tls.required"))
        return fail(err, ERR_DENIED,
                    "the server takes only TLS (tls.required)" FIX
                    "use --server https://%s, with --ca FILE if it has a CA of its own (tls/ca.crt "
                    "in its data folder)",
                    url_endpoint(client->url.host, client->url.port).text);
    return fail(err,
                client->status == 403   ? ERR_DENIED
                : client->status == 404 ? ERR_NOT_FOUND
                : client->status == 400 ? ERR_INVALID
                                        : ERR_UPSTREAM,
                "%s", message);
}

/* Proxy variables are ignored. They are meant for the internet, and the server is internal. */
struct http_stream *client_send(struct client *client, const struct client_request *call,
                                struct error *err)
{
    AUTO(url_drop) struct url url = { 0 };
    AUTO(strings_drop) struct strings headers = { 0 };

    client->status = 0;
    if (!url_parse(&client->url, call->path, &url, err))
        return NULL;
    if (call->header)
        strings_add(&headers, call->header);
    if (!client->skip_verify)
        add_login(&headers);
    if (client->is_local_admin)
        add_admin_token(client, &headers);

    struct http_request request = {
        .method = call->method,
        .url = &url,
        .headers = headers,
        .body = call->body,
        .upload = call->upload,
        .route = { .ca_file = client->ca_file,
                   .client_cert = variable("STOWAGE_CLIENT_CERT"),
                   .client_key = variable("STOWAGE_CLIENT_KEY"),
                   .skip_verify = client->skip_verify },
        .deadline = client_deadline(client),
        .header_timeout = call->upload ? client->timeout : 0,
    };
    AUTO(http_close)
    struct http_stream *stream = http_open(client->pool, &request, &client->fault, err);

    if (!stream) {
        explain_no_reply(client, err);
        return NULL;
    }
    client->status = http_status(stream);
    return client->status / 100 == 2 || explain_refusal(client, stream, err) ? TAKE(stream) : NULL;
}

static struct http_stream *send_request(struct client *client, const char *path, const json_t *body,
                                        struct error *err)
{
    AUTO(drop_str) char *text = body ? must(json_dumps(body, JSON_COMPACT)) : NULL;
    struct client_request post = { "POST", path, "Content-Type: application/json", text };

    return client_send(client, body ? &post : &(struct client_request){ .path = path }, err);
}

bool client_get(struct client *client, const char *path, size_t limit, struct buf *out,
                struct error *err)
{
    AUTO(http_close) struct http_stream *stream = send_request(client, path, NULL, err);

    return stream && http_read_all(stream, limit, client_deadline(client), out, err);
}

json_t *client_call(struct client *client, const char *path, const json_t *body, struct error *err)
{
    AUTO(http_close) struct http_stream *stream = send_request(client, path, body, err);
    AUTO(buf_drop) struct buf text = { 0 };

    if (!stream || !http_read_all(stream, MAX_REPLY_SIZE, client_deadline(client), &text, err))
        return NULL;

    json_t *reply = parse_object(text.data, text.length);
    if (!reply)
        not_stowage(client, err);
    return reply;
}

/* Consumes the whole lines at the start of `pending`, and keeps the latest in `*last`. */
static bool visit_lines(struct buf *pending, client_visitor *visit, void *arg, json_t **last)
{
    char *start = pending->data, *stop = start + pending->length;

    for (char *end; (end = memchr(start, '\n', (size_t)(stop - start))); start = end + 1) {
        json_decref(*last);
        *last = parse_object(start, (size_t)(end - start));
        if (!*last)
            return false;
        visit(arg, *last);
    }
    pending->length = (size_t)(stop - start);
    memmove(pending->data, start, pending->length + 1);
    return pending->length <= MAX_REPLY_SIZE;
}

static bool read_lines(struct client *client, const char *path, const json_t *body,
                       client_visitor *visit, void *arg, json_t **last, struct error *err)
{
    AUTO(http_close) struct http_stream *stream = send_request(client, path, body, err);
    AUTO(buf_drop) struct buf pending = { 0 };
    char piece[16 * KIB];
    ssize_t count;

    if (!stream)
        return false;
    while ((count = http_read(stream, piece, sizeof piece, client_deadline(client), err)) > 0) {
        buf_add(&pending, piece, (size_t)count);
        if (!visit_lines(&pending, visit, arg, last))
            return not_stowage(client, err);
    }
    return count == 0 && (!pending.length || not_stowage(client, err));
}

json_t *client_stream(struct client *client, const char *path, const json_t *body,
                      client_visitor *visit, void *arg, struct error *err)
{
    json_auto_t *last = NULL;

    if (!read_lines(client, path, body, visit, arg, &last, err))
        return NULL;
    if (text_equal(json_member(last, "state"), "done"))
        return TAKE(last);
    error_set(err, ERR_UPSTREAM, "%s", json_member(last, "error") ?: "the reply ended early");
    return NULL;
}
