#include "registry/origin/peer/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/encoding.h"
#include "registry/origin/peer/private.h"

#define MAX_REPLY_SIZE (8 * MIB)
#define MAX_CLOCK_DIFFERENCE (5 * MINUTE)
#define MAX_IDS_PER_PERIOD 32768

static char *seal_json(struct peers *peers, const json_t *message)
{
    AUTO(drop_secret) char *text = must(json_dumps(message, JSON_COMPACT));

    pthread_mutex_lock(&peers->lock);
    struct seal_key key = peers->key;
    pthread_mutex_unlock(&peers->lock);
    return seal(&key, text, strlen(text));
}

static json_t *unseal_json(struct peers *peers, const char *sealed)
{
    AUTO(buf_drop) struct buf text = { 0 };

    pthread_mutex_lock(&peers->lock);
    struct seal_key key = peers->key;
    pthread_mutex_unlock(&peers->lock);
    return sealed && unseal(&key, sealed, &text) ? json_decode(text.data, text.length, 0, NULL)
                                                 : NULL;
}

static json_t *address_request(struct peers *peers, const struct peer_call *call)
{
    json_t *request = json_deep_copy(call->request);
    uint8_t random[12];
    char id[2 * sizeof random + 1];

    random_bytes(random, sizeof random);
    hex_encode(id, random, sizeof random);
    message_set_text(request, "id", id);
    message_set_text(request, "from", peers_self(peers).text);
    message_set_text(request, "to", call->member);
    message_set_number(request, "time", (uint64_t)clock_wall_ms());
    message_set_flag(request, "has_pushed", peers->has_pushed);
    return request;
}

static struct http_stream *send_request(struct peers *peers, const struct peer_call *call,
                                        const json_t *request, struct error *err)
{
    pthread_mutex_lock(&peers->lock);
    AUTO(config_drop) struct config *config = config_ref(peers->config);
    pthread_mutex_unlock(&peers->lock);

    struct call_limits limits = peers_call_limits(peers, call->one_of_many);
    AUTO(drop_str)
    char *text = xformat("%s://%s" PEER_ROUTE, config->peers.tls ? "https" : "http", call->member);
    AUTO(drop_str) char *body = seal_json(peers, request);
    AUTO(url_drop) struct url url = { 0 };
    struct http_request http = {
        .method = "POST",
        .url = &url,
        .body = body,
        .route = { .ca_file = config->peers.ca_file ?: config->tls.ca_cert, .only_ca_file = true },
        .deadline = { clock_ms() + limits.connect * (config->peers.tls ? 2 : 1),
                      call->stop ?: &peers->stopping },
        .header_timeout = limits.reply + call->wait,
    };

    return url_parse(NULL, text, &url, err) ? http_open(peers->pool, &http, NULL, err) : NULL;
}

static bool read_reply(struct peers *peers, const struct peer_call *call, const json_t *request,
                       struct peer_reply *out, struct error *err)
{
    struct deadline deadline = { clock_ms() + 5 * SECOND, call->stop ?: &peers->stopping };
    const char *sealed = http_header(out->body, PEER_HEADER);
    int status = http_status(out->body);
    AUTO(buf_drop) struct buf body = { 0 };

    if (!sealed) {
        if (!http_read_all(out->body, MAX_REPLY_SIZE, deadline, &body, err))
            return false;
        http_close(&out->body);
        sealed = body.data;
    }
    if (status == 403)
        return fail(err, ERR_MISCONFIGURED,
                    "%s refuses this server's requests" FIX
                    "give every member the same peers.key_file and peers.tls",
                    call->member);
    if (status == 404)
        return fail(err, ERR_MISCONFIGURED,
                    "%s is no member of a fleet" FIX
                    "set `peers` there, or remove it from peers.members",
                    call->member);
    out->fields = unseal_json(peers, sealed);
    return text_equal(message_text(out->fields, "reply_to"), message_text(request, "id")) ||
           fail(err, ERR_UPSTREAM, "%s answered with status %d, and without proof of the key",
                call->member, status);
}

static bool take_error(const json_t *fields, struct error *err)
{
    uint64_t kind = message_number(fields, "error_kind", 0);

    if (!kind)
        return false;
    *err = (struct error){ kind <= ERR_IO ? (enum error_kind)kind : ERR_UPSTREAM,
                           .upstream_status = (int)message_number(fields, "upstream_status", 0) };
    TEXT_COPY(err->cause, message_text(fields, "error"));
    TEXT_COPY(err->fix, message_text(fields, "fix"));
    return true;
}

bool peer_call(struct peers *peers, const struct peer_call *call, struct peer_reply *out,
               struct error *err)
{
    json_auto_t *request = address_request(peers, call);
    int64_t started = clock_ms();

    peer_reply_drop(out);
    out->body = send_request(peers, call, request, err);
    out->answered = out->body && read_reply(peers, call, request, out, err) &&
                    !(message_flag(out->fields, "refused") && take_error(out->fields, err));
    if (out->answered) {
        peers_note_answer(peers, call->member, message_flag(out->fields, "has_pushed"));
        return !take_error(out->fields, err);
    }
    /* ERR_BUSY means that this server ended the call. Work that takes too long is no sign either.
     */
    if (err->kind != ERR_BUSY &&
        !(call->wait && clock_ms() - started >= MAX(call->wait, 2 * SECOND)))
        peers_note_failure(peers, call->member, started, err);
    http_close(&out->body);
    return false;
}

void peer_reply_drop(struct peer_reply *reply)
{
    json_decref(reply->fields);
    http_close(&reply->body);
    *reply = (struct peer_reply){ 0 };
}

bool peer_ping(struct peers *peers, const char *member, struct latch *stop)
{
    AUTO(peer_reply_drop) struct peer_reply reply = { 0 };
    json_auto_t *request = message_new("ping", NULL);

    return peer_call(peers, &(struct peer_call){ member, request, .stop = stop }, &reply,
                     &(struct error){ 0 });
}

/* An id is remembered for longer than its request's time is accepted, unless members send so many
 * requests that the limit ends a period early. */
static bool is_new_id(struct peers *peers, const char *id)
{
    LOCKED(&peers->lock);
    if (clock_ms() - peers->period_started > 2 * MAX_CLOCK_DIFFERENCE ||
        peers->seen_ids[0].count >= MAX_IDS_PER_PERIOD) {
        table_clear(&peers->seen_ids[1], NULL);
        peers->seen_ids[1] = peers->seen_ids[0];
        peers->seen_ids[0] = (struct table){ 0 };
        peers->period_started = clock_ms();
    }
    return !table_get(&peers->seen_ids[1], id) && !table_put(&peers->seen_ids[0], id, peers);
}

json_t *peer_open_request(struct peers *peers, const char *body, struct error *err)
{
    json_auto_t *request = unseal_json(peers, body);
    int64_t difference = llabs(clock_wall_ms() - (int64_t)message_number(request, "time", 0));
    const char *to = message_text(request, "to");

    err->kind = 0;
    if (!*message_text(request, "id") || !is_new_id(peers, message_text(request, "id"))) {
        error_set(
            err, ERR_DENIED,
            "this route is for the members of a fleet, and each of their requests counts once");
        return NULL;
    }
    if (difference > MAX_CLOCK_DIFFERENCE)
        error_set(err, ERR_MISCONFIGURED,
                  "the clocks of %s and %s differ by %" PRId64 " s, and the limit is 300" FIX
                  "set both by NTP",
                  message_text(request, "from"), to, difference / SECOND);
    else if (!peers_is_self(peers, to))
        error_set(err, ERR_MISCONFIGURED,
                  "%s leads to a member that knows itself as %s" FIX
                  "if an address is translated on the way, set peers.address there",
                  to, peers_self(peers).text);
    else
        peers_note_request(peers, message_text(request, "from"),
                           message_flag(request, "has_pushed"));
    message_set_flag(request, "refused", err->kind);
    return TAKE(request);
}

char *peer_seal_reply(struct peers *peers, const json_t *request, json_t *fields,
                      const struct error *err)
{
    json_auto_t *reply = err->kind ? json_object() : json_incref(fields);

    message_set_text(reply, "reply_to", message_text(request, "id"));
    message_set_flag(reply, "has_pushed", peers->has_pushed);
    if (err->kind) {
        message_set_flag(reply, "refused", message_flag(request, "refused"));
        message_set_number(reply, "error_kind", err->kind);
        message_set_number(reply, "upstream_status", (uint64_t)err->upstream_status);
        message_set_text(reply, "error", err->cause);
        message_set_text(reply, "fix", err->fix);
    }
    return seal_json(peers, reply);
}

json_t *message_new(const char *op, const struct repo *repo)
{
    json_t *message = json_pack("{ss}", "op", op);

    if (repo) {
        message_set_text(message, "host", repo->host);
        message_set_text(message, "name", repo->name);
    }
    return message;
}

void message_set_text(json_t *message, const char *key, const char *text)
{
    if (text && *text)
        json_object_set_new(message, key, json_text(text));
}

void message_set_number(json_t *message, const char *key, uint64_t number)
{
    if (number != SIZE_UNKNOWN)
        json_object_set_new(message, key, json_integer((json_int_t)number));
}

void message_set_flag(json_t *message, const char *key, bool flag)
{
    if (flag)
        json_object_set_new(message, key, json_true());
}

void message_set_digest(json_t *message, const char *key, const struct digest *digest)
{
    if (digest->algorithm)
        message_set_text(message, key, digest_text(digest).text);
}

const char *message_text(const json_t *message, const char *key)
{
    return json_member(message, key) ?: "";
}

uint64_t message_number(const json_t *message, const char *key, uint64_t otherwise)
{
    const json_t *number = json_object_get(message, key);

    return json_is_integer(number) && json_integer_value(number) >= 0
               ? (uint64_t)json_integer_value(number)
               : otherwise;
}

bool message_flag(const json_t *message, const char *key)
{
    return json_is_true(json_object_get(message, key));
}

struct member_name message_member(const json_t *message, const char *key)
{
    const char *text = message_text(message, key);
    struct member_name name = { "" };

    /* It becomes the host of a URL, and appears in logs. */
    if (!text[strspn(text, "0123456789abcdef.:[]")])
        TEXT_COPY(name.text, text);
    return name;
}

struct digest message_digest(const json_t *message, const char *key)
{
    struct digest digest;

    return digest_parse(message_text(message, key), &digest, &(struct error){ 0 })
               ? digest
               : (struct digest){ 0 };
}

bool message_repo(const json_t *message, struct repo *out, struct error *err)
{
    *out = (struct repo){ 0 };
    /* The host may be one of those under which copies of pushed content are kept. */
    return name_check(message_text(message, "name"), err) &&
           ((TEXT_COPY(out->name, message_text(message, "name")) &&
             TEXT_COPY(out->host, message_text(message, "host"))) ||
            fail(err, ERR_INVALID, "the repository's name is too long"));
}

bool message_image(const json_t *message, struct repo *repo, struct reference *reference,
                   struct error *err)
{
    return message_repo(message, repo, err) &&
           reference_parse(message_text(message, "reference"), reference, err);
}
