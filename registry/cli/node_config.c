/* stowage node-config: asks the server what nodes must know, and prints or writes their files. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/cli/client.h"
#include "registry/cli/output.h"
#include "registry/node/runtime.h"
#include "registry/node/trust.h"
#include "registry/upstream/address.h"

#define MAX_CA_SIZE (512 * KIB)

struct job {
    const struct runtime *runtime;
    struct client client;
    struct fingerprint expected, fingerprint; /* "" for none */
    struct url address;                       /* for nodes */
    char *origin, *root, *ca_path;
    struct buf ca;
    int ca_fd, lock_fd;
    json_t *info;
    struct mirror mirror;
    struct setup setup;
};

static void job_drop(struct job *job)
{
    setup_drop(&job->setup);
    strings_drop(&job->mirror.hosts);
    strings_drop(&job->mirror.patterns);
    json_decref(job->info);
    client_drop(&job->client);
    url_drop(&job->address);
    buf_drop(&job->ca);
    drop_fd(&job->ca_fd);
    drop_fd(&job->lock_fd);
    free(job->origin);
    free(job->root);
    free(job->ca_path);
}

static bool parse_address(struct job *job, const char *given, struct error *err)
{
    const struct url *server = &job->client.url;
    struct url_endpoint usual = url_endpoint(server->host, server->port);
    const char *address = given ? given : usual.text;
    AUTO(drop_str) char *text = xformat("%s%s", strstr(address, "://") ? "" : "https://", address);
    char checked[NAME_MAX_LENGTH + 1];

    if (strchr(text, '@') || !url_parse(NULL, text, &job->address, err) ||
        !text_equal(url_target(&job->address), "/") ||
        !host_normalize(job->address.authority, checked, err))
        return fail(err, ERR_INVALID,
                    "--address must be HOST:PORT, or http://HOST:PORT for plain HTTP");
    job->origin =
        xformat("%s://%s", job->address.secure ? "https" : "http", job->address.authority);
    return true;
}

static bool open_root(struct job *job, const char *root, struct error *err)
{
    job->root = realpath(root, NULL);
    job->lock_fd = job->root ? open(job->root, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    job->setup.root = job->root;
    return job->lock_fd >= 0 || fail_errno(err, "--write %s", root);
}

static bool download_ca(struct job *job, struct buf *pem, struct error *err)
{
    struct client *client = &job->client;

    /* Either the fingerprint vouches for it, or the connection is plain anyway. */
    client->skip_verify = *job->expected.text || !client->url.secure;
    bool ok = client_get(client, "/ca.crt", MAX_CA_SIZE, pem, err) || client->status == 404;
    client->skip_verify = false;
    if (!ok && client->fault == HTTP_FAULT_UNTRUSTED)
        return fail(err, err->kind, "%s; or pass the CA's --fingerprint", err->text);
    return ok;
}

static bool fetch_ca(struct job *job, struct error *err)
{
    const char *file = job->client.ca_file;
    AUTO(buf_drop) struct buf pem = { 0 };
    unsigned count;

    if (!(file ? file_read(file, MAX_CA_SIZE, &pem, err) : download_ca(job, &pem, err)))
        return false;
    if (!file && !pem.length)
        return !*job->expected.text ||
               fail(err, ERR_INVALID,
                    "the server has no CA of its own to check --fingerprint "
                    "against; pass the CA of its certificate with --ca FILE");
    if (!trust_read(pem.data ? pem.data : "", &job->ca, &job->fingerprint, &count, err))
        return fail_context(err, "%s", file ? file : "the server's /ca.crt");
    if (*job->expected.text && !text_equal(job->expected.text, job->fingerprint.text))
        return fail(err, ERR_DENIED,
                    "the CA's fingerprint is %s, not the expected %s; nothing was changed",
                    job->fingerprint.text, job->expected.text);
    if (*job->expected.text && !file && count > 1)
        return fail(err, ERR_DENIED,
                    "the server sent %u certificates, and a fingerprint vouches for one; pass them "
                    "with --ca FILE",
                    count);
    job->client.ca_file = job->ca_path = trust_as_file(job->ca.data, &job->ca_fd, err);
    return job->ca_path;
}

/* The same port speaks both. */
static bool switch_to_tls(struct client *client, struct error *err)
{
    free(client->origin);
    client->origin = xformat("https://%s", url_endpoint(client->url.host, client->url.port).text);
    return url_parse(NULL, client->origin, &client->url, err);
}

static bool fetch_info(struct job *job, struct error *err)
{
    struct client *client = &job->client;

    job->info = client_call(client, "/api/v1/info", NULL, err);
    if (!job->info && client->status == 403 && !client->url.secure && switch_to_tls(client, err))
        job->info = client_call(client, "/api/v1/info", NULL, err);
    return job->info;
}

/* The names end up in paths and config files, so the server's word for them is not enough. */
static bool read_upstreams(struct job *job, struct error *err)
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

static bool explain_distrust(const struct job *job, struct error *err)
{
    if (trust_lacks_name(err))
        return fail(err, ERR_MISCONFIGURED,
                    "the server's certificate does not cover %s; %s, or choose another --address",
                    job->address.host,
                    member_flag(job->info, "own_ca")
                        ? "add it to `tls.names` in the server's config and restart it"
                        : "get a `tls.cert` that does");
    return fail(err, ERR_MISCONFIGURED, "%s; pass the CA that issued it with --ca FILE", err->text);
}

static bool check_address(struct job *job, struct error *err)
{
    struct trial trial = { .origin = &job->address, .ca = job->ca.data };
    enum http_fault fault;

    if (!job->address.secure && member_flag(job->info, "tls_required"))
        return fail(err, ERR_MISCONFIGURED,
                    "the server takes only TLS (tls.required); leave http:// out of --address");
    if (trust_try(trial, &fault, err))
        return true;

    /* Only nodes may be able to reach it. The certificate is the same by any way. */
    if (fault == HTTP_FAULT_OTHER) {
        setup_note(&job->setup, "Check that nodes can reach %s, for this machine cannot: %s",
                   job->address.authority, err->text);
        trial.through = &job->client.url;
        if (!job->address.secure || trust_try(trial, &fault, err))
            return true;
    }
    if (fault == HTTP_FAULT_NOT_TLS)
        return fail(err, ERR_MISCONFIGURED, "%s; to do without TLS, pass --address http://%s",
                    err->text, url_endpoint(job->address.host, job->address.port).text);
    return fault == HTTP_FAULT_UNTRUSTED ? explain_distrust(job, err) : false;
}

static void add_notes(struct job *job)
{
    struct address address;

    if (text_equal(job->address.host, "localhost") ||
        (address_parse(job->address.host, &address) && address_is_loopback(&address)))
        setup_note(&job->setup,
                   "%s works only on the server's own machine; for other nodes pass "
                   "--address",
                   job->address.authority);
    if (member_flag(job->info, "login_required"))
        setup_note(&job->setup,
                   "The server asks for a login, and a node without one pulls from the "
                   "upstream instead; set `auth.anonymous: pull` to let nodes in");
}

static bool plan(struct job *job, struct error *err)
{
    struct mirror *mirror = &job->mirror;

    if (!fetch_ca(job, err) || !fetch_info(job, err) || !read_upstreams(job, err) ||
        !check_address(job, err))
        return false;
    mirror->url = job->origin;
    mirror->address = job->address.authority;
    mirror->secure = job->address.secure;
    mirror->ca = mirror->secure ? job->ca.data : NULL;
    mirror->default_upstream = json_member(job->info, "default_upstream");
    add_notes(job);

    /* Two runs on one node take turns. Where the filesystem has no locks, they do without. */
    if (job->root)
        flock(job->lock_fd, LOCK_EX);
    return job->runtime->plan(job->runtime, mirror, &job->setup, err);
}

static bool is_shown(const struct change *change)
{
    return change->refusal || change_is_needed(change);
}

static const char *action_of(const struct job *job, const struct change *change)
{
    if (change->refusal)
        return "refused";
    if (!job->root || setup_is_refused(&job->setup))
        return "proposed";
    return !change->before ? "created" : change->after ? "changed" : "removed";
}

static const char *restart_command(const struct job *job)
{
    for (size_t i = 0; i < job->setup.count; i++) {
        const struct change *change = job->setup.changes[i];

        if (is_shown(change) && change->needs_restart)
            return job->runtime->restart;
    }
    return NULL;
}

static void print_json(const struct job *job)
{
    json_t *files = json_array(), *notes = json_array();

    for (size_t i = 0; i < job->setup.count; i++) {
        const struct change *change = job->setup.changes[i];

        if (is_shown(change))
            json_array_append_new(
                files,
                json_pack("{so ss so so so}", "path", json_text(change->path), "action",
                          action_of(job, change), "lines", json_text(change->lines), "backup",
                          json_text(change->backup), "reason", json_text(change->refusal)));
    }
    for (size_t i = 0; i < job->setup.notes.count; i++)
        json_array_append_new(notes, json_text(job->setup.notes.items[i]));

    json_auto_t *result =
        json_pack("{ss ss so so so so}", "runtime", job->runtime->name, "address", job->origin,
                  "fingerprint", json_text(job->mirror.ca ? job->fingerprint.text : NULL), "files",
                  files, "restart", json_text(restart_command(job)), "notes", notes);
    print_json_line(result);
}

static void print_change(const struct job *job, const struct change *change)
{
    AUTO(drop_str) char *path = make_printable(xstrdup(change->path));
    const char *action = action_of(job, change);

    if (job->root && !setup_is_refused(&job->setup))
        printf("%s %s%s%s\n", action, path, change->backup ? "; the old one is " : "",
               change->backup ? make_printable(strrchr(change->backup, '/') + 1) : "");
    else if (change->lines)
        printf("\n# %s %s\n%s", change->before ? "Add to" : "Create", path, change->lines);
}

/* As comments, so that what is printed for one file can be pasted whole. */
static void print_text(const struct job *job)
{
    bool is_written = job->root && !setup_is_refused(&job->setup), is_changed = false;
    const char *lead = is_written ? "" : "# ", *restart = restart_command(job);

    printf("%s%s pulls through %s, and from the upstream if that fails.\n", lead,
           job->runtime->name, job->origin);
    if (job->mirror.ca)
        printf("%sCA fingerprint (SHA-256): %s\n", lead, job->fingerprint.text);
    for (size_t i = 0; i < job->setup.count; i++) {
        if (is_shown(job->setup.changes[i])) {
            print_change(job, job->setup.changes[i]);
            is_changed = true;
        }
    }
    fputs(is_written ? "" : "\n", stdout);
    for (size_t i = 0; i < job->setup.notes.count; i++)
        printf("%sNote: %s.\n", lead, make_printable(job->setup.notes.items[i]));
    if (restart)
        printf("%sA restart is needed: %s\n", lead, restart);
    else
        printf("%s%s restart is needed.\n", lead, is_changed ? "No" : "Nothing changed, so no");
}

static int report_refusals(const struct setup *setup)
{
    fflush(stdout);
    for (size_t i = 0; i < setup->count; i++) {
        const struct change *change = setup->changes[i];

        if (change->refusal)
            fprintf(stderr, "stowage: cannot merge safely into %s: %s\n",
                    make_printable(change->path), make_printable(change->refusal));
    }
    fputs("stowage: nothing was changed; mend that and run this again, or add the printed lines "
          "by hand\n",
          stderr);
    return EXIT_FAILED;
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(job_drop) struct job job = { .ca_fd = -1, .lock_fd = -1 };
    const char *root = NULL, *address = NULL, *fingerprint = NULL;
    bool as_json = false;
    const struct flag flags[] = {
        { "write", "ROOT", "install the files under ROOT: / on the node itself", &root },
        { "address", "HOST:PORT", "how nodes reach the server (default: as --server)", &address },
        { "fingerprint", "SHA256", "fail unless the CA has this fingerprint", &fingerprint },
        { "json", .help = "print the result as JSON", .given = &as_json },
        CLIENT_FLAGS(&job.client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first != argc - 1 || !(job.runtime = runtime_named(argv[first])))
        return usage_error(command, "name one runtime: " RUNTIME_NAMES);
    if (!client_open(&job.client, &err) || !parse_address(&job, address, &err) ||
        (fingerprint && !fingerprint_parse(fingerprint, &job.expected, &err)) ||
        (root && !open_root(&job, root, &err)))
        return report(EXIT_USAGE, &err);
    if (!plan(&job, &err)) {
        make_printable(err.text);
        return report(EXIT_FAILED, &err);
    }

    bool is_refused = setup_is_refused(&job.setup);
    if (root && !is_refused && !setup_apply(&job.setup, &err)) {
        error_prefix(&err, "the changes were taken back");
        return report(EXIT_FAILED, &err);
    }
    (as_json ? print_json : print_text)(&job);
    return finish_output(is_refused ? report_refusals(&job.setup) : EXIT_DONE);
}

const struct command node_config_command = {
    .name = "node-config",
    .summary = "make a node's container runtime pull through the server",
    .arguments = "RUNTIME [FLAGS]",
    .help = "Prints, or with --write installs, the mirror settings and the CA for\n" RUNTIME_NAMES
            ".\nIt keeps other settings, backs up what it changes, and changes nothing if it "
            "cannot\nmerge safely. Nodes use HTTPS unless --address starts with "
            "http://.\n" CLIENT_LOGIN_HELP "\n\nExample:\n"
            "  stowage node-config containerd --server cache.lan:5000 --write /",
    .run = run,
};
