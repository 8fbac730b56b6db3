/* stowage doctor: checks each step of a pull. The node is checked here, the rest by the server. */
#include <stdio.h>
#include <stdlib.h>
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

static void doctor_run_drop(struct doctor_run *doctor)
{
    client_drop(&doctor->client);
    json_decref(doctor->findings);
    json_decref(doctor->info);
    inspection_drop(&doctor->inspection);
    free(doctor->root);
}

static char *node_config_fix(const struct doctor_run *doctor)
{
    return xformat("run `stowage node-config %s --server %s --write %s`", doctor->runtime->name,
                   doctor->client.origin, doctor->root);
}

/* node-config sets up only the hosts that the server has. */
static char *mirroring_fix(const struct doctor_run *doctor)
{
    AUTO(drop_str) char *command = node_config_fix(doctor);

    if (text_equal(doctor->repo.host, doctor->client.url.authority))
        return TAKE(command);
    return xformat("with %s under the server's `upstreams`, %s", doctor->repo.host, command);
}

static bool is_server(const struct doctor_run *doctor, const struct url *url)
{
    return text_equal(url->host, doctor->client.url.host) && url->port == doctor->client.url.port;
}

/* With nothing configured for it, a node asks the image's own host, which may be Stowage. */
static void add_direct_endpoint(struct doctor_run *doctor)
{
    struct endpoint *endpoint = inspection_add(&doctor->inspection, NO_FILE, doctor->repo.host);
    struct address address;

    /* Only containers/image verifies a registry on loopback. */
    if (endpoint && doctor->runtime != &crio_runtime && doctor->runtime != &podman_runtime)
        endpoint->skip_verify =
            text_equal(endpoint->url.host, "localhost") ||
            (address_parse(endpoint->url.host, &address) && address_is_loopback(&address));
}

/* True if the runtime has something to report: an endpoint for Stowage, or a broken config. */
static bool inspect(struct doctor_run *doctor, const struct runtime *runtime)
{
    struct inspection *inspection = &doctor->inspection;

    inspection_drop(inspection);
    doctor->runtime = runtime;
    if (!runtime->inspect(runtime, inspection))
        return true;
    if (!inspection->count)
        add_direct_endpoint(doctor);
    for (size_t i = 0; i < inspection->count && !doctor->endpoint; i++)
        if (inspection->endpoints[i].is_ours || is_server(doctor, &inspection->endpoints[i].url))
            doctor->endpoint = &inspection->endpoints[i];
    return doctor->endpoint;
}

/* A machine often has several runtimes, such as dockerd and its containerd. If k3s or RKE2 is
 * installed, that is the one to check. */
static void choose_runtime(struct doctor_run *doctor)
{
    const struct runtime *first = NULL;

    for (const struct runtime *const *runtime = runtimes; *runtime; runtime++) {
        if (!runtime_is_on(*runtime, doctor->root))
            continue;
        first = first ?: *runtime;
        if (inspect(doctor, *runtime) ||
            (doctor->is_node && (first == &k3s_runtime || first == &rke2_runtime)))
            return;
    }
    if (first)
        inspect(doctor, first);
}

static bool report_bypass(const struct doctor_run *doctor)
{
    const struct inspection *inspection = &doctor->inspection;
    const char *asked =
        inspection->count ? inspection->endpoints[0].url.authority : doctor->repo.host;
    AUTO(drop_str) char *command = node_config_fix(doctor);
    AUTO(drop_str)
    char *fix =
        text_equal(asked, doctor->repo.host)
            ? mirroring_fix(doctor)
            : xformat("if %s is Stowage, name it with --server; otherwise %s", asked, command);

    if (doctor->runtime == &docker_runtime && !text_equal(doctor->repo.host, DOCKER_HUB)) {
        free(fix);
        fix = xformat("dockerd mirrors only Docker Hub, so pull %s/%s/%s",
                      doctor->client.url.authority, host_as_prefix(doctor->repo.host).text,
                      doctor->repo.name);
    }
    return finding_add(
        doctor->findings, doctor->is_node ? VERDICT_FAILED : VERDICT_WARNING, "node", fix,
        "%s asks %s for this image, and not Stowage, so it depends on the node's own "
        "DNS, proxy and IPv6 route",
        doctor->runtime->name, asked);
}

static bool check_node(struct doctor_run *doctor)
{
    const struct inspection *inspection = &doctor->inspection;

    if (doctor->runtime)
        inspect(doctor, doctor->runtime);
    else
        choose_runtime(doctor);
    if (!doctor->runtime)
        return step_skipped(doctor->findings, "node",
                            "run this on a node, or pass --root or --runtime",
                            "no container runtime was found under %s", doctor->root);

    AUTO(drop_str) char *command = node_config_fix(doctor);
    AUTO(drop_str) char *usual_fix = mirroring_fix(doctor);
    const struct endpoint *endpoint = doctor->endpoint;

    if (inspection->problem.kind)
        return step_error(doctor->findings, "node", &inspection->problem, usual_fix);
    if (!endpoint)
        return report_bypass(doctor);
    if (endpoint->digests_only && !doctor->reference.digest.algorithm)
        return step_failed(
            doctor->findings, "node",
            "allow tags there: the capability \"resolve\", or pull-from-mirror = \"all\"",
            "by %s, Stowage is asked for digests only, and this is a tag", endpoint->file);
    if (endpoint != inspection->endpoints)
        return step_warned(doctor->findings, "node", command, "by %s, %s asks %s before Stowage",
                           endpoint->file, doctor->runtime->name,
                           inspection->endpoints[0].url.authority);
    return step_passed(doctor->findings, "node", "by %s, %s asks %s://%s", endpoint->file,
                       doctor->runtime->name, endpoint->url.secure ? "https" : "http",
                       endpoint->url.authority);
}

/* Correct files have no effect until the runtime has read them. */
static bool check_running(const struct doctor_run *doctor)
{
    const struct endpoint *endpoint = doctor->endpoint;
    struct error why;

    if (!endpoint || text_equal(endpoint->file, NO_FILE))
        return true;

    AUTO(drop_str)
    char *url =
        xformat("%s://%s", endpoint->url.secure ? "https" : "http", endpoint->url.authority);
    AUTO(drop_str) char *restart = xformat("run `%s`", doctor->runtime->restart ?: "");
    AUTO(strings_drop) struct strings hosts = { 0 };

    strings_add(&hosts, doctor->repo.host);
    switch (
        runtime_ask(doctor->runtime, (struct running_query){ doctor->root, url, &hosts }, &why)) {
    case RUNNING_CURRENT:
        return step_passed(doctor->findings, "runtime", "the running %s has those settings",
                           doctor->runtime->name);
    case RUNNING_STALE:
    case RUNNING_CRI_FAILED:
        return step_failed(doctor->findings, "runtime", restart, "%s", error_message(&why).text);
    case RUNNING_STOPPED:
    case RUNNING_WITHOUT_CRI:
        return step_warned(doctor->findings, "runtime", restart, "%s", error_message(&why).text);
    case RUNNING_UNKNOWN:
        break;
    }
    return !*why.cause ||
           step_skipped(doctor->findings, "runtime", "run this as root, on the node",
                        "the running %s could not be asked whether it has those settings: %s",
                        doctor->runtime->name, error_message(&why).text);
}

/* It only warns, since a pull works either way. */
static bool check_unpacking(const struct doctor_run *doctor)
{
    if (doctor->runtime == &containerd_runtime)
        containerd_check_unpacking(doctor->root, doctor->findings);
    return true;
}

static bool explain_unreached(const struct doctor_run *doctor, enum http_fault fault,
                              const struct error *err)
{
    const struct endpoint *endpoint = doctor->endpoint;
    AUTO(drop_str) char *command = node_config_fix(doctor);
    AUTO(drop_str) char *fix = NULL;

    if (fault == HTTP_FAULT_WRONG_NAME) {
        fix = xformat("add %s to `tls.names` in the server's config, and restart it",
                      endpoint->url.host);
        return step_failed(doctor->findings, "stowage", fix, "its certificate does not cover %s",
                           endpoint->url.host);
    }
    if (fault == HTTP_FAULT_UNTRUSTED)
        return step_failed(
            doctor->findings, "stowage", command, "%s has %s: %s", doctor->runtime->name,
            endpoint->ca.length ? "the wrong CA" : "no CA for Stowage", error_message(err).text);
    fix = fault == HTTP_FAULT_DNS
              ? xformat("nodes cannot count on cluster DNS, so %s with --address IP:PORT", command)
              : xformat("start Stowage there, or open the firewall; if it has moved, %s", command);
    return step_failed(doctor->findings, "stowage", fix, "%s, which %s names",
                       error_message(err).text, endpoint->file);
}

static bool check_endpoint(struct doctor_run *doctor)
{
    struct endpoint *endpoint = doctor->endpoint;
    AUTO(drop_str)
    char *proxy_file = runtime_proxy_file(doctor->runtime, doctor->root, &endpoint->url);
    AUTO(drop_str) char *roots = NULL;
    struct url plain = endpoint->url;
    enum http_fault fault;
    struct error err;

    if (proxy_file) {
        AUTO(drop_str)
        char *fix = xformat("add %s to NO_PROXY there, and restart %s", endpoint->url.host,
                            doctor->runtime->name);

        return step_failed(doctor->findings, "stowage", fix,
                           "by %s, %s sends its requests for Stowage to a proxy", proxy_file,
                           doctor->runtime->name);
    }

    /* Under --root, this program's own system roots are not the node's. */
    root_read(doctor->root, SYSTEM_ROOTS, &roots, &err);
    AUTO(drop_str) char *ca = xformat("%s%s", endpoint->ca.data ?: "", roots ?: "");
    plain.secure = false;
    return trust_try((struct tls_check){ &endpoint->url, *ca ? ca : NULL, endpoint->skip_verify },
                     &fault, &err) ||
           (endpoint->may_use_http && trust_try((struct tls_check){ &plain }, &fault, &err)) ||
           explain_unreached(doctor, fault, &err);
}

/* A client that sends no `ns` names the upstream in the path, or relies on default_upstream. */
static bool check_naming(const struct doctor_run *doctor)
{
    const struct endpoint *endpoint = doctor->endpoint;
    const char *host = doctor->repo.host, *path = url_target(&endpoint->url);
    const char *prefix = text_equal(path, "/v2") ? "" : text_after(path, "/v2/") ?: path + 1;
    AUTO(drop_str) char *command = node_config_fix(doctor);

    if (!endpoint->url.secure && member_flag(doctor->info, "tls_required"))
        return step_failed(doctor->findings, "stowage", command,
                           "%s says plain HTTP, but the server has tls.required", endpoint->file);
    if (*prefix ? text_after(prefix, host_as_prefix(host).text) != NULL
                : endpoint->sends_ns || text_equal(endpoint->url.authority, host) ||
                      text_equal(json_member(doctor->info, "default_upstream"), host))
        return true;
    return step_failed(doctor->findings, "stowage",
                       doctor->runtime == &docker_runtime
                           ? "set `default_upstream: docker.io` in the server's config"
                           : command,
                       "by %s, %s asks for %s%s%s, and Stowage cannot tell that it means %s",
                       endpoint->file, doctor->runtime->name, prefix, *prefix ? "/" : "",
                       doctor->repo.name, host);
}

static bool check_stowage(struct doctor_run *doctor)
{
    struct client *client = &doctor->client;
    struct error err;

    if (doctor->endpoint && !check_endpoint(doctor))
        return false;
    doctor->info = client_call(client, "/api/v1/info", NULL, &err);
    if (!doctor->info)
        return step_error(doctor->findings, "stowage", &err, NULL);
    if (doctor->endpoint && !check_naming(doctor))
        return false;
    if (member_flag(doctor->info, "login_required"))
        return step_warned(doctor->findings, "stowage",
                           "give nodes a login for it, or set `auth.anonymous: pull`",
                           "it answers, but not to a node without a login");
    return step_passed(doctor->findings, "stowage", "version %s answers at %s",
                       json_member(doctor->info, "version") ?: "?",
                       doctor->endpoint ? doctor->endpoint->url.authority : client->url.authority);
}

static char *with_namespace(const struct doctor_run *doctor, const char *path)
{
    struct buf target = { 0 };

    buf_printf(&target, "%s?ns=", path);
    percent_encode(&target, doctor->repo.host);
    return buf_take(&target);
}

static bool check_plain_pull(struct doctor_run *doctor)
{
    AUTO(drop_str)
    char *path =
        xformat("/v2/%s/manifests/%s", doctor->repo.name, reference_text(&doctor->reference).text);
    AUTO(drop_str) char *target = with_namespace(doctor, path);
    AUTO(buf_drop) struct buf manifest = { 0 };
    struct error err;

    step_skipped(
        doctor->findings, "server",
        "run this on the server's own machine, or set STOWAGE_USER and STOWAGE_PASSWORD "
        "to an admin's",
        "its DNS, proxy, certificate, login, platform and disk steps need the admin right");
    if (!client_get(&doctor->client, target, MANIFEST_MAX_SIZE, &manifest, &err))
        return step_error(doctor->findings, "pull", &err,
                          err.kind == ERR_NOT_FOUND
                              ? "check the spelling of the name and the tag"
                              : "run this with the admin right to see which step fails");
    return step_passed(doctor->findings, "pull", "Stowage serves the manifest");
}

static bool check_server(struct doctor_run *doctor)
{
    AUTO(drop_str) char *target = with_namespace(doctor, "/api/v1/doctor");
    json_auto_t *question =
        json_pack("{ss ss ss}", "name", doctor->repo.name, "reference",
                  reference_text(&doctor->reference).text, "platform", doctor->platform.text);
    struct error err;

    doctor->client.timeout = 2 * MINUTE;

    json_auto_t *answer = client_call(&doctor->client, target, question, &err);
    if (!answer && (doctor->client.status == 401 || doctor->client.status == 403))
        return check_plain_pull(doctor);
    if (!answer)
        return step_error(doctor->findings, "server", &err, NULL);
    if (json_array_extend(doctor->findings, json_object_get(answer, "steps")) < 0)
        return step_failed(doctor->findings, "server", "check --server", "its answer has no steps");
    return !findings_failed(doctor->findings);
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

static void print_result(const struct doctor_run *doctor, const char *image, bool as_json)
{
    json_auto_t *result = json_pack("{so sb sO}", "image", json_text(image), "ok",
                                    !findings_failed(doctor->findings), "steps", doctor->findings);

    if (as_json)
        print_json_line(result);
    else
        print_findings(doctor->findings);
}

static bool open_root(struct doctor_run *doctor, const char *root, struct error *err)
{
    struct stat st;

    doctor->root = realpath(root, NULL);
    doctor->inspection = (struct inspection){ .root = doctor->root, .repo = &doctor->repo };
    return (doctor->root && stat(doctor->root, &st) == 0 && S_ISDIR(st.st_mode)) ||
           fail(err, ERR_INVALID, "--root %s is not a folder", root);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(doctor_run_drop)
    struct doctor_run doctor = { .platform = platform_native(), .findings = json_array() };
    const char *root = NULL, *runtime = NULL, *platform = NULL;
    bool as_json = false;
    const struct flag flags[] = {
        { "root", "ROOT", "where the node's files are (default: /)", &root },
        { "runtime", "NAME", "the node's runtime (default: the one found there)", &runtime },
        { "platform", "OS/ARCH", "the node's platform (default: this machine's)", &platform },
        { "json", .help = "print the steps as JSON", .given = &as_json },
        CLIENT_FLAGS(&doctor.client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first != argc - 1)
        return usage_error(command, "name one image");
    if (runtime && !(doctor.runtime = runtime_named(runtime)))
        return usage_error(command, "--runtime must be " RUNTIME_NAMES);
    if (platform &&
        (!platform_parse(platform, &doctor.platform, &err) || text_equal(platform, PLATFORM_ALL)))
        return usage_error(command, "--platform must be one, like linux/amd64 or linux/arm/v7");
    if (!image_parse(argv[first], &doctor.repo, &doctor.reference, &err)) {
        finding_add(doctor.findings, VERDICT_FAILED, "reference", NULL, "%s",
                    make_printable(error_message(&err).text));
        if (as_json)
            print_result(&doctor, argv[first], true);
        return report(EXIT_USAGE, &err);
    }
    if (!client_open(&doctor.client, &err) || !open_root(&doctor, root ?: "/", &err))
        return report(EXIT_USAGE, &err);

    doctor.is_node = root || runtime;
    step_passed(doctor.findings, "reference", "%s%s%s", repo_text(&doctor.repo).text,
                doctor.reference.digest.algorithm ? "@" : ":",
                reference_text(&doctor.reference).text);

    bool ok = check_node(&doctor) && check_running(&doctor) && check_unpacking(&doctor) &&
              check_stowage(&doctor) && check_server(&doctor);
    print_result(&doctor, argv[first], as_json);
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
