#include "registry/cli/node_job.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/file.h"
#include "registry/cli/output.h"
#include "registry/client/address.h"

#define MAX_CA_SIZE (512 * KIB)

void node_job_drop(struct node_job **pointer)
{
    struct node_job *job = TAKE(*pointer);

    if (!job)
        return;
    strings_drop(&job->mirror.hosts);
    strings_drop(&job->mirror.patterns);
    strings_drop(&job->mirror.aliases);
    strings_drop(&job->notes);
    json_decref(job->info);
    client_drop(&job->client);
    url_drop(&job->address);
    buf_drop(&job->ca);
    drop_fd(&job->ca_fd);
    free(job->origin);
    free(job->root);
    free(job->ca_path);
    free(job);
}

static bool parse_origin(const char *address, struct url *out)
{
    AUTO(drop_str) char *text = xformat("%s%s", strstr(address, "://") ? "" : "https://", address);
    char checked[NAME_MAX_LENGTH + 1];
    struct error ignored;

    return !strchr(text, '@') && url_parse(NULL, text, out, &ignored) &&
           text_equal(url_target(out), "/") && host_normalize(out->authority, checked, &ignored);
}

static bool parse_address(struct node_job *job, const char *given, struct error *err)
{
    struct url_endpoint usual = url_endpoint(job->client.url.host, job->client.url.port);

    if (!parse_origin(given ?: usual.text, &job->address))
        return fail(err, ERR_INVALID,
                    "--address must be HOST:PORT, or http://HOST:PORT for plain HTTP");
    job->origin =
        xformat("%s://%s", job->address.secure ? "https" : "http", job->address.authority);
    return true;
}

static bool parse_aliases(struct node_job *job, const struct strings *given, struct error *err)
{
    if (given->count > NODE_MAX_ALIASES)
        return fail(err, ERR_INVALID, "--alias may be given %d times at most", NODE_MAX_ALIASES);
    for (size_t i = 0; i < given->count; i++) {
        AUTO(url_drop) struct url url = { 0 };

        if (!parse_origin(given->items[i], &url) || !url.secure)
            return fail(err, ERR_INVALID, "--alias must be HOST:PORT or https://HOST:PORT");
        if (!text_equal(url.authority, job->address.authority) &&
            !strings_contain(&job->mirror.aliases, url.authority))
            strings_add(&job->mirror.aliases, url.authority);
    }
    return true;
}

static bool open_root(struct node_job *job, const char *root, struct error *err)
{
    struct stat st;

    job->root = realpath(root, NULL);
    if (!job->root || stat(job->root, &st) < 0)
        return fail_errno(err, "--write %s", root);
    return S_ISDIR(st.st_mode) || fail(err, ERR_INVALID, "--write %s is not a folder", root);
}

struct node_job *node_job_new(const struct node_options *options, struct error *err)
{
    AUTO(node_job_drop) struct node_job *job = xalloc(sizeof *job);

    *job = (struct node_job){ .runtime = options->runtime, .client = options->client, .ca_fd = -1 };
    job->mirror.parallel_unpack = options->parallel_unpack;
    if (!client_open(&job->client, err) || !parse_address(job, options->address, err) ||
        !parse_aliases(job, &options->aliases, err) ||
        (options->fingerprint && !fingerprint_parse(options->fingerprint, &job->expected, err)) ||
        (options->root && !open_root(job, options->root, err)))
        return NULL;
    return TAKE(job);
}

static bool download_ca(struct node_job *job, struct buf *pem, struct error *err)
{
    struct client *client = &job->client;

    /* TLS is not verified if the fingerprint will be checked instead. */
    client->skip_verify = *job->expected.text || !client->url.secure;
    bool ok = client_get(client, "/ca.crt", MAX_CA_SIZE, pem, err) || client->status == 404;
    client->skip_verify = false;
    if (!ok && http_fault_is_certificate(client->fault))
        return fail_wrapped(err, err->kind, "%s" FIX "or pass the CA's --fingerprint", err->cause);
    return ok;
}

static bool fetch_ca(struct node_job *job, struct error *err)
{
    const char *file = job->client.ca_file;
    AUTO(buf_drop) struct buf pem = { 0 };
    unsigned count;

    if (!(file ? file_read(file, MAX_CA_SIZE, &pem, err) : download_ca(job, &pem, err)))
        return false;
    if (!file && !pem.length)
        return !*job->expected.text ||
               fail(err, ERR_INVALID,
                    "the server has no CA of its own to check --fingerprint against" FIX
                    "pass the CA of its certificate with --ca FILE");
    if (!trust_read(pem.data ? pem.data : "", &job->ca, &job->fingerprint, &count, err))
        return fail_context(err, "%s", file ? file : "the server's /ca.crt");
    if (*job->expected.text && !text_equal(job->expected.text, job->fingerprint.text))
        return fail(err, ERR_DENIED,
                    "the CA's fingerprint is %s, not the expected %s; nothing was changed",
                    job->fingerprint.text, job->expected.text);
    if (*job->expected.text && !file && count > 1)
        return fail(err, ERR_DENIED,
                    "the server sent %u certificates, and a fingerprint vouches for one" FIX
                    "pass them with --ca FILE",
                    count);
    job->client.ca_file = job->ca_path = trust_as_file(job->ca.data, &job->ca_fd, err);
    return job->ca_path;
}

/* The server accepts HTTP and TLS on the same port. */
static bool switch_to_tls(struct client *client, struct error *err)
{
    free(client->origin);
    client->origin = xformat("https://%s", url_endpoint(client->url.host, client->url.port).text);
    return url_parse(NULL, client->origin, &client->url, err);
}

static bool fetch_info(struct node_job *job, struct error *err)
{
    struct client *client = &job->client;

    job->info = client_call(client, "/api/v1/info", NULL, err);
    if (!job->info && client->status == 403 && !client->url.secure && switch_to_tls(client, err))
        job->info = client_call(client, "/api/v1/info", NULL, err);
    return job->info;
}

/* The names are validated, because they end up in paths and config files. */
static bool read_upstreams(struct node_job *job, struct error *err)
{
    const json_t *upstream;
    size_t i;

    json_array_foreach (json_object_get(job->info, "upstreams"), i, upstream) {
        const char *name = member_text(upstream, "name");
        char host[NAME_MAX_LENGTH + 1];

        if (strchr(name, '*'))
            strings_add(&job->mirror.patterns, name);
        else if (host_normalize(name, host, err))
            strings_add(&job->mirror.hosts, host);
        else
            return fail_context(err, "the server names an upstream that cannot be one");
    }
    return true;
}

static bool explain_untrusted_certificate(const struct node_job *job, enum http_fault fault,
                                          struct error *err)
{
    if (fault == HTTP_FAULT_WRONG_NAME)
        return fail(err, ERR_MISCONFIGURED,
                    "the server's certificate does not cover %s" FIX
                    "%s, or choose another --address",
                    job->address.host,
                    member_flag(job->info, "own_ca")
                        ? "add it to `tls.names` in the server's config and restart it"
                        : "get a `tls.cert` that does");
    return fail_wrapped(err, ERR_MISCONFIGURED,
                        "%s" FIX "pass the CA that issued it with --ca FILE", err->cause);
}

static bool check_address(struct node_job *job, struct error *err)
{
    struct tls_check check = { .origin = &job->address, .ca = job->ca.data };
    enum http_fault fault;

    if (!job->address.secure && member_flag(job->info, "tls_required"))
        return fail(err, ERR_MISCONFIGURED,
                    "the server takes only TLS (tls.required)" FIX
                    "leave http:// out of --address");
    if (trust_try(check, &fault, err))
        return true;

    /* Perhaps only nodes can reach the address. --server presents the same certificate. */
    if (fault == HTTP_FAULT_OTHER || fault == HTTP_FAULT_DNS) {
        AUTO(drop_str)
        char *note = xformat("Check that nodes can reach %s, because this machine cannot: %s",
                             job->address.authority, error_message(err).text);

        strings_add(&job->notes, note);
        check.through = &job->client.url;
        if (!job->address.secure || trust_try(check, &fault, err))
            return true;
    }
    if (fault == HTTP_FAULT_NOT_TLS)
        return fail_wrapped(err, ERR_MISCONFIGURED,
                            "%s" FIX "to do without TLS, pass --address http://%s", err->cause,
                            url_endpoint(job->address.host, job->address.port).text);
    return http_fault_is_certificate(fault) && explain_untrusted_certificate(job, fault, err);
}

bool node_job_ask_server(struct node_job *job, struct error *err)
{
    struct mirror *mirror = &job->mirror;

    if (!fetch_ca(job, err) || !fetch_info(job, err) || !read_upstreams(job, err) ||
        !check_address(job, err))
        return false;
    mirror->url = job->origin;
    mirror->address = job->address.authority;
    mirror->secure = job->address.secure;
    mirror->ca = mirror->secure ? job->ca.data : NULL;
    mirror->alias_ca = mirror->aliases.count ? job->ca.data : NULL;
    mirror->default_upstream = json_member(job->info, "default_upstream");
    return true;
}

static void add_notes(const struct node_job *job, struct setup *setup)
{
    for (size_t i = 0; i < job->notes.count; i++)
        setup_note(setup, "%s", job->notes.items[i]);
    if (host_is_loopback(job->address.host))
        setup_note(setup,
                   "%s works only on the server's own machine; for other nodes pass "
                   "--address",
                   job->address.authority);
    if (member_flag(job->info, "login_required"))
        setup_note(setup, "The server asks for a login, and a node without one pulls from the "
                          "upstream instead; set `auth.anonymous: pull` to let nodes in");
}

bool node_job_plan(const struct node_job *job, struct setup *setup, struct error *err)
{
    setup->root = job->root;
    add_notes(job, setup);
    return job->runtime->plan(job->runtime, &job->mirror, setup, err);
}

void node_job_plan_undo(const struct node_job *job, struct setup *setup)
{
    setup->root = job->root;
    setup->is_undo = true;
    job->runtime->undo(job->runtime, setup);
}

static bool check_route(const struct node_job *job, const char *host, struct error *err)
{
    struct repo repo = { 0 };
    AUTO(inspection_drop) struct inspection inspection = { .root = job->root, .repo = &repo };

    TEXT_COPY(repo.host, host);
    if (!job->runtime->inspect(job->runtime, &inspection)) {
        *err = inspection.problem;
        return false;
    }
    for (size_t i = 0; i < inspection.count; i++)
        if (text_equal(inspection.endpoints[i].url.authority, job->address.authority) &&
            !inspection.endpoints[i].digests_only)
            return true;
    return fail(err, ERR_MISCONFIGURED,
                "%s does not ask Stowage for tags of %s" FIX "`stowage doctor` says why",
                job->runtime->name, host);
}

bool node_job_check_routes(const struct node_job *job, struct error *err)
{
    AUTO(drop_str) char *proxy_file = runtime_proxy_file(job->runtime, job->root, &job->address);

    if (proxy_file)
        return fail(err, ERR_MISCONFIGURED,
                    "by %s, %s sends its requests for Stowage to a proxy" FIX
                    "add %s to NO_PROXY there",
                    proxy_file, job->runtime->name, job->address.host);
    if (job->runtime == &docker_runtime)
        return check_route(job, DOCKER_HUB, err);

    /* In registries.conf, a host may be blocked or sent elsewhere on purpose. The plan notes it. */
    if (job->runtime == &crio_runtime || job->runtime == &podman_runtime)
        return true;
    for (size_t i = 0; i < job->mirror.hosts.count; i++)
        if (!check_route(job, job->mirror.hosts.items[i], err))
            return false;
    return true;
}

enum running node_job_ask_runtime(const struct node_job *job, struct error *why)
{
    return runtime_ask(job->runtime,
                       (struct running_query){ job->root, job->origin, &job->mirror.hosts }, why);
}
