/* stowage doctor: walks the route of a pull. The node's steps are taken here, the rest by the
 * server. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/encoding.h"
#include "common/findings.h"
#include "common/oci/platform.h"
#include "registry/cli/client.h"
#include "registry/cli/output.h"
#include "registry/client/address.h"
#include "registry/node/runtime.h"
#include "registry/node/trust.h"

#define SYSTEM_ROOTS "/etc/ssl/certs/ca-certificates.crt"
#define NO_FILE "its defaults"

struct doctor_run {
    struct client client;
    struct repo repo;
    struct reference reference;
    struct platform platform;
    json_t *findings, *info;

    const struct runtime *runtime; /* NULL if the node has none */
    bool is_node;                  /* the caller said so; otherwise this may be anyone's laptop */
    char *root;
    struct inspection inspection;
    struct endpoint *endpoint; /* by which the node reaches Stowage, or NULL */
};

static void visit_drop(struct doctor_run *visit)
{
    client_drop(&visit->client);
    json_decref(visit->findings);
    json_decref(visit->info);
    inspection_drop(&visit->inspection);
    free(visit->root);
}

static char *node_config_fix(const struct doctor_run *visit)
{
    return xformat("run `stowage node-config %s --server %s --write %s`", visit->runtime->name,
                   visit->client.origin, visit->root);
}

/* node-config sets up only the hosts that the server has. */
static char *mirroring_fix(const struct doctor_run *visit)
{
    AUTO(drop_str) char *command = node_config_fix(visit);

    if (text_equal(visit->repo.host, visit->client.url.authority))
        return TAKE(command);
    return xformat("with %s under the server's `upstreams`, %s", visit->repo.host, command);
}

static bool is_server(const struct doctor_run *visit, const struct url *url)
{
    return text_equal(url->host, visit->client.url.host) && url->port == visit->client.url.port;
}

/* With nothing configured for it, a node asks the image's own host, which may be Stowage. */
static void add_direct_endpoint(struct doctor_run *visit)
{
    struct endpoint *endpoint = inspection_add(&visit->inspection, NO_FILE, visit->repo.host);
    struct address address;

    /* Only containers/image verifies a registry on loopback. */
    if (endpoint && visit->runtime != &crio_runtime && visit->runtime != &podman_runtime)
        endpoint->skip_verify =
            text_equal(endpoint->url.host, "localhost") ||
            (address_parse(endpoint->url.host, &address) && address_is_loopback(&address));
}

/* True if the runtime has anything to report: a way to Stowage, or a broken config. */
static bool inspect(struct doctor_run *visit, const struct runtime *runtime)
{
    struct inspection *inspection = &visit->inspection;

    inspection_drop(inspection);
    visit->runtime = runtime;
    if (!runtime->inspect(runtime, inspection))
        return true;
    if (!inspection->count)
        add_direct_endpoint(visit);
    for (size_t i = 0; i < inspection->count && !visit->endpoint; i++)
        if (inspection->endpoints[i].is_ours || is_server(visit, &inspection->endpoints[i].url))
            visit->endpoint = &inspection->endpoints[i];
    return visit->endpoint;
}

/* A machine often has several, such as dockerd and its containerd. A Kubernetes that brings its
 * own leaves no doubt. */
static void choose_runtime(struct doctor_run *visit)
{
    const struct runtime *first = NULL;

    for (const struct runtime *const *runtime = runtimes; *runtime; runtime++) {
        if (!runtime_is_on(*runtime, visit->root))
            continue;
        first = first ?: *runtime;
        if (inspect(visit, *runtime) ||
            (visit->is_node && (first == &k3s_runtime || first == &rke2_runtime)))
            return;
    }
    if (first)
        inspect(visit, first);
}

static bool report_bypass(const struct doctor_run *visit)
{
    const struct inspection *inspection = &visit->inspection;
    const char *asked =
        inspection->count ? inspection->endpoints[0].url.authority : visit->repo.host;
    AUTO(drop_str) char *command = node_config_fix(visit);
    AUTO(drop_str)
    char *fix =
        text_equal(asked, visit->repo.host)
            ? mirroring_fix(visit)
            : xformat("if %s is Stowage, name it with --server; otherwise %s", asked, command);

    if (visit->runtime == &docker_runtime && !text_equal(visit->repo.host, DOCKER_HUB)) {
        free(fix);
        fix = xformat("dockerd mirrors only Docker Hub, so pull %s/%s/%s",
                      visit->client.url.authority, host_as_prefix(visit->repo.host).text,
                      visit->repo.name);
    }
    return finding_add(
        visit->findings, visit->is_node ? VERDICT_FAILED : VERDICT_WARNING, "node", fix,
        "%s asks %s for this image, and not Stowage, so it depends on the node's own "
        "DNS, proxy and IPv6 route",
        visit->runtime->name, asked);
}

static bool report_problem(const struct doctor_run *visit)
{
    const struct inspection *inspection = &visit->inspection;
    AUTO(drop_str) char *usual = mirroring_fix(visit);

    return step_error(visit->findings, "node", &inspection->problem, usual);
}

static bool check_node(struct doctor_run *visit)
{
    const struct inspection *inspection = &visit->inspection;

    if (visit->runtime)
        inspect(visit, visit->runtime);
    else
        choose_runtime(visit);
    if (!visit->runtime)
        return step_skipped(visit->findings, "node",
                            "run this on a node, or pass --root or --runtime",
                            "no container runtime was found under %s", visit->root);

    AUTO(drop_str) char *command = node_config_fix(visit);
    const struct endpoint *endpoint = visit->endpoint;

    if (inspection->problem.kind)
        return report_problem(visit);
    if (!endpoint)
        return report_bypass(visit);
    if (endpoint->digests_only && !visit->reference.digest.algorithm)
        return step_failed(
            visit->findings, "node",
            "allow tags there: the capability \"resolve\", or pull-from-mirror = \"all\"",
            "by %s, Stowage is asked for digests only, and this is a tag", endpoint->file);
    if (endpoint != inspection->endpoints)
        return step_warned(visit->findings, "node", command, "by %s, %s asks %s before Stowage",
                           endpoint->file, visit->runtime->name,
                           inspection->endpoints[0].url.authority);
    return step_passed(visit->findings, "node", "by %s, %s asks %s://%s", endpoint->file,
                       visit->runtime->name, endpoint->url.secure ? "https" : "http",
                       endpoint->url.authority);
}

/* Files that are right do nothing until the runtime has read them. */
static bool check_running(const struct doctor_run *visit)
{
    const struct endpoint *endpoint = visit->endpoint;
    struct error why;

    if (!endpoint || text_equal(endpoint->file, NO_FILE))
        return true;

    AUTO(drop_str)
    char *url =
        xformat("%s://%s", endpoint->url.secure ? "https" : "http", endpoint->url.authority);
    AUTO(drop_str) char *restart = xformat("run `%s`", visit->runtime->restart ?: "");
    AUTO(strings_drop) struct strings hosts = { 0 };

    strings_add(&hosts, visit->repo.host);
    switch (runtime_ask(visit->runtime, (struct running_query){ visit->root, url, &hosts }, &why)) {
    case RUNNING_CURRENT:
        return step_passed(visit->findings, "runtime", "the running %s has those settings",
                           visit->runtime->name);
    case RUNNING_STALE:
        return step_failed(visit->findings, "runtime", restart, "%s", error_message(&why).text);
    case RUNNING_STOPPED:
    case RUNNING_WITHOUT_CRI:
        return step_warned(visit->findings, "runtime", restart, "%s", error_message(&why).text);
    case RUNNING_UNKNOWN:
        break;
    }
    return !*why.cause ||
           step_skipped(visit->findings, "runtime", "run this as root, on the node",
                        "the running %s could not be asked whether it has those settings: %s",
                        visit->runtime->name, error_message(&why).text);
}

static bool explain_unreached(const struct doctor_run *visit, enum http_fault fault,
                              const struct error *err)
{
    const struct endpoint *endpoint = visit->endpoint;
    AUTO(drop_str) char *command = node_config_fix(visit);
    AUTO(drop_str) char *fix = NULL;

    if (fault == HTTP_FAULT_WRONG_NAME) {
        fix = xformat("add %s to `tls.names` in the server's config, and restart it",
                      endpoint->url.host);
        return step_failed(visit->findings, "stowage", fix, "its certificate does not cover %s",
                           endpoint->url.host);
    }
    if (fault == HTTP_FAULT_UNTRUSTED)
        return step_failed(
            visit->findings, "stowage", command, "%s has %s: %s", visit->runtime->name,
            endpoint->ca.length ? "the wrong CA" : "no CA for Stowage", error_message(err).text);
    fix = fault == HTTP_FAULT_DNS
              ? xformat("nodes cannot count on cluster DNS, so %s with --address IP:PORT", command)
              : xformat("start Stowage there, or open the firewall; if it has moved, %s", command);
    return step_failed(visit->findings, "stowage", fix, "%s, which %s names",
                       error_message(err).text, endpoint->file);
}

static bool check_nodes_way(struct doctor_run *visit)
{
    struct endpoint *endpoint = visit->endpoint;
    AUTO(drop_str)
    char *proxy_file = runtime_proxy_file(visit->runtime, visit->root, &endpoint->url);
    AUTO(drop_str) char *roots = NULL;
    struct url plain = endpoint->url;
    enum http_fault fault;
    struct error err;

    if (proxy_file) {
        AUTO(drop_str)
        char *fix = xformat("add %s to NO_PROXY there, and restart %s", endpoint->url.host,
                            visit->runtime->name);

        return step_failed(visit->findings, "stowage", fix,
                           "by %s, %s sends its requests for Stowage to a proxy", proxy_file,
                           visit->runtime->name);
    }

    /* Under --root, this program's own system roots are not the node's. */
    root_read(visit->root, SYSTEM_ROOTS, &roots, &err);
    AUTO(drop_str) char *ca = xformat("%s%s", endpoint->ca.data ?: "", roots ?: "");
    plain.secure = false;
    return trust_try((struct tls_check){ &endpoint->url, *ca ? ca : NULL, endpoint->skip_verify },
                     &fault, &err) ||
           (endpoint->may_use_http && trust_try((struct tls_check){ &plain }, &fault, &err)) ||
           explain_unreached(visit, fault, &err);
}

/* A client that sends no `ns` names the upstream in the path, or counts on default_upstream. */
static bool check_naming(const struct doctor_run *visit)
{
    const struct endpoint *endpoint = visit->endpoint;
    const char *host = visit->repo.host, *path = url_target(&endpoint->url);
    const char *prefix = text_equal(path, "/v2") ? "" : text_after(path, "/v2/") ?: path + 1;
    AUTO(drop_str) char *command = node_config_fix(visit);

    if (!endpoint->url.secure && member_flag(visit->info, "tls_required"))
        return step_failed(visit->findings, "stowage", command,
                           "%s says plain HTTP, but the server has tls.required", endpoint->file);
    if (*prefix ? text_after(prefix, host_as_prefix(host).text) != NULL
                : endpoint->sends_ns || text_equal(endpoint->url.authority, host) ||
                      text_equal(json_member(visit->info, "default_upstream"), host))
        return true;
    return step_failed(visit->findings, "stowage",
                       visit->runtime == &docker_runtime
                           ? "set `default_upstream: docker.io` in the server's config"
                           : command,
                       "by %s, %s asks for %s%s%s, and Stowage cannot tell that it means %s",
                       endpoint->file, visit->runtime->name, prefix, *prefix ? "/" : "",
                       visit->repo.name, host);
}

static bool check_stowage(struct doctor_run *visit)
{
    struct client *client = &visit->client;
    struct error err;

    if (visit->endpoint && !check_nodes_way(visit))
        return false;
    visit->info = client_call(client, "/api/v1/info", NULL, &err);
    if (!visit->info)
        return step_error(visit->findings, "stowage", &err, NULL);
    if (visit->endpoint && !check_naming(visit))
        return false;
    if (member_flag(visit->info, "login_required"))
        return step_warned(visit->findings, "stowage",
                           "give nodes a login for it, or set `auth.anonymous: pull`",
                           "it answers, but not to a node without a login");
    return step_passed(visit->findings, "stowage", "version %s answers at %s",
                       json_member(visit->info, "version") ?: "?",
                       visit->endpoint ? visit->endpoint->url.authority : client->url.authority);
}

static char *with_namespace(const struct doctor_run *visit, const char *path)
{
    struct buf target = { 0 };

    buf_printf(&target, "%s?ns=", path);
    percent_encode(&target, visit->repo.host);
    return buf_take(&target);
}

static bool check_plain_pull(struct doctor_run *visit)
{
    AUTO(drop_str)
    char *path =
        xformat("/v2/%s/manifests/%s", visit->repo.name, reference_text(&visit->reference).text);
    AUTO(drop_str) char *target = with_namespace(visit, path);
    AUTO(buf_drop) struct buf manifest = { 0 };
    struct error err;

    step_skipped(
        visit->findings, "server",
        "run this on the server's own machine, or set STOWAGE_USER and STOWAGE_PASSWORD "
        "to an admin's",
        "its DNS, proxy, certificate, login, platform and disk steps need the admin right");
    if (!client_get(&visit->client, target, MANIFEST_MAX_SIZE, &manifest, &err))
        return step_error(visit->findings, "pull", &err,
                          err.kind == ERR_NOT_FOUND
                              ? "check the spelling of the name and the tag"
                              : "run this with the admin right to see which step fails");
    return step_passed(visit->findings, "pull", "Stowage serves the manifest");
}

static bool check_server(struct doctor_run *visit)
{
    AUTO(drop_str) char *target = with_namespace(visit, "/api/v1/doctor");
    json_auto_t *question =
        json_pack("{ss ss ss}", "name", visit->repo.name, "reference",
                  reference_text(&visit->reference).text, "platform", visit->platform.text);
    struct error err;

    visit->client.timeout = 2 * MINUTE;

    json_auto_t *answer = client_call(&visit->client, target, question, &err);
    if (!answer && (visit->client.status == 401 || visit->client.status == 403))
        return check_plain_pull(visit);
    if (!answer)
        return step_error(visit->findings, "server", &err, NULL);
    if (json_array_extend(visit->findings, json_object_get(answer, "steps")) < 0)
        return step_failed(visit->findings, "server", "check --server", "its answer has no steps");
    return !findings_failed(visit->findings);
}

static void print_findings(const json_t *findings)
{
    const json_t *finding;
    size_t i;

    json_array_foreach (findings, i, finding) {
        const char *fix = json_member(finding, "fix");
        AUTO(drop_str) char *detail = xstrdup(member_text(finding, "detail"));
        AUTO(drop_str) char *advice = xstrdup(fix ?: "");

        printf("%-8s %-12s %s\n", member_text(finding, "status"), member_text(finding, "step"),
               make_printable(detail));
        if (fix)
            printf("%21s %s\n", "fix:", make_printable(advice));
    }
}

static void print_result(const struct doctor_run *visit, const char *image, bool as_json)
{
    json_auto_t *result = json_pack("{so sb sO}", "image", json_text(image), "ok",
                                    !findings_failed(visit->findings), "steps", visit->findings);

    if (!as_json) {
        print_findings(visit->findings);
        return;
    }
    print_json_line(result);
}

static bool open_root(struct doctor_run *visit, const char *root, struct error *err)
{
    struct stat st;

    visit->root = realpath(root, NULL);
    visit->inspection = (struct inspection){ .root = visit->root, .repo = &visit->repo };
    return (visit->root && stat(visit->root, &st) == 0 && S_ISDIR(st.st_mode)) ||
           fail(err, ERR_INVALID, "--root %s is not a folder", root);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(visit_drop)
    struct doctor_run visit = { .platform = platform_native(), .findings = json_array() };
    const char *root = NULL, *runtime = NULL, *platform = NULL;
    bool as_json = false;
    const struct flag flags[] = {
        { "root", "ROOT", "where the node's files are (default: /)", &root },
        { "runtime", "NAME", "the node's runtime (default: the one found there)", &runtime },
        { "platform", "OS/ARCH", "the node's platform (default: this machine's)", &platform },
        { "json", .help = "print the steps as JSON", .given = &as_json },
        CLIENT_FLAGS(&visit.client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first != argc - 1)
        return usage_error(command, "name one image");
    if (runtime && !(visit.runtime = runtime_named(runtime)))
        return usage_error(command, "--runtime must be " RUNTIME_NAMES);
    if (platform &&
        (!platform_parse(platform, &visit.platform, &err) || text_equal(platform, PLATFORM_ALL)))
        return usage_error(command, "--platform must be one, like linux/amd64 or linux/arm/v7");
    if (!image_parse(argv[first], &visit.repo, &visit.reference, &err)) {
        finding_add(visit.findings, VERDICT_FAILED, "reference", NULL, "%s",
                    make_printable(error_message(&err).text));
        if (as_json)
            print_result(&visit, argv[first], true);
        return report(EXIT_USAGE, &err);
    }
    if (!client_open(&visit.client, &err) || !open_root(&visit, root ?: "/", &err))
        return report(EXIT_USAGE, &err);

    visit.is_node = root || runtime;
    step_passed(visit.findings, "reference", "%s%s%s", repo_text(&visit.repo).text,
                visit.reference.digest.algorithm ? "@" : ":",
                reference_text(&visit.reference).text);

    bool ok = check_node(&visit) && check_running(&visit) && check_stowage(&visit) &&
              check_server(&visit);
    print_result(&visit, argv[first], as_json);
    return finish_output(ok ? EXIT_DONE : EXIT_FAILED);
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "find out why an image does not pull",
    .arguments = "IMAGE [FLAGS]",
    .help = "Walks the route of a pull, from this node's runtime through the server to the "
            "upstream,\nand stops at the first broken step with its cause and its fix. The "
            "server's steps\nneed the admin right. " CLIENT_LOGIN_HELP "\n\nExample:\n"
            "  stowage doctor nvcr.io/nvidia/cuda:12.4.1-base-ubuntu22.04 --server cache.lan:5000",
    .run = run,
};
