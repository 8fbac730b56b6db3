#include "registry/node/runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/table.h"
#include "registry/node/trust.h"

const struct runtime *const runtimes[] = {
    &k3s_runtime,    &rke2_runtime,   &crio_runtime,     &containerd_runtime,
    &docker_runtime, &podman_runtime, &buildkit_runtime, NULL,
};

const struct runtime *runtime_named(const char *name)
{
    const struct runtime *const *runtime = runtimes;

    while (*runtime && !text_equal((*runtime)->name, name))
        runtime++;
    return *runtime;
}

bool runtime_is_on(const struct runtime *runtime, const char *root)
{
    for (const char *const *sign = runtime->markers; *sign; sign++)
        if (root_has(root, *sign))
            return true;
    return false;
}

enum running runtime_ask(const struct runtime *runtime, struct running_query query,
                         struct error *why)
{
    *why = (struct error){ 0 };
    return runtime->ask && query.root ? runtime->ask(runtime, query, why) : RUNNING_UNKNOWN;
}

/* Reads NAME=value words, as both environment files and units' Environment= lines have them. */
static void read_variables(char *text, struct table *variables)
{
    for (char *line; (line = strsep(&text, "\n"));) {
        line = text_trim(line);
        if (*line == '#' || *line == ';')
            continue;
        if (text_after(line, "Environment="))
            line += strlen("Environment=");
        for (char *name; (name = strsep(&line, "=")) && line;) {
            line += strspn(line, "\"'");
            char *value = strsep(&line, "\"' \t");

            name += strspn(name, "\"' \t");
            text_lower(name);
            free(table_put(variables, name, xstrdup(value)));
        }
    }
}

/* k3s and RKE2 let a variable be set for their containerd alone. */
static const char *variable(const struct table *variables, const char *name)
{
    AUTO(drop_str) char *specific = xformat("containerd_%s", name);
    const char *value = table_get(variables, specific);

    return value ? value : table_get(variables, name);
}

/* The files that may set the service's command line or environment. */
static void list_service_files(const struct runtime *runtime, const char *root, struct strings *out)
{
    static const char *const places[][2] = {
        { "/etc/systemd/system/", ".service" },
        { "/etc/default/", "" },
        { "/etc/sysconfig/", "" },
        { "/etc/systemd/system/", ".service.env" },
        { "/etc/systemd/system/", ".service.d/*.conf" },
    };

    for (const char *const *service = runtime->services; *service; service++) {
        for (size_t i = 0; i < LENGTH(places); i++) {
            AUTO(drop_str) char *pattern = xformat("%s%s%s", places[i][0], *service, places[i][1]);

            root_glob(root, pattern, out);
        }
    }
}

char *runtime_flag_file(const struct runtime *runtime, const char *root, const char *flag)
{
    AUTO(strings_drop) struct strings files = { 0 };

    list_service_files(runtime, root, &files);
    for (size_t i = 0; i < files.count; i++) {
        AUTO(drop_secret) char *text = root_text(root, files.items[i]);

        for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
            if (!strchr("#;", *text_trim(line)) && strstr(line, flag))
                return xstrdup(files.items[i]);
    }
    return NULL;
}

char *runtime_proxy_file(const struct runtime *runtime, const char *root, const struct url *url)
{
    AUTO(strings_drop) struct strings files = { 0 };
    struct table variables = { 0 };
    const char *source = NULL;

    list_service_files(runtime, root, &files);
    for (size_t i = 0; i < files.count; i++) {
        AUTO(drop_secret) char *text = root_text(root, files.items[i]);

        if (text && strcasestr(text, "_proxy="))
            source = files.items[i];
        read_variables(text, &variables);
    }

    struct proxy_environment environment = { variable(&variables, "http_proxy"),
                                             variable(&variables, "https_proxy"),
                                             variable(&variables, "no_proxy") };
    const char *proxy = proxy_choose(&environment, url->secure, url->host, url->port);
    bool is_proxied = proxy && *proxy;

    table_clear(&variables, free);
    return is_proxied ? xstrdup(source) : NULL;
}

bool inspection_fail(struct inspection *inspection, const char *fix, const char *fmt, ...)
{
    va_list args;

    va_start(args, fmt);
    error_vset(&inspection->problem, ERR_MISCONFIGURED, fmt, args);
    va_end(args);
    TEXT_COPY(inspection->problem.fix, fix ?: "");
    return false;
}

struct endpoint *inspection_add(struct inspection *inspection, const char *file,
                                const char *address)
{
    AUTO(drop_str) char *text = xformat("%s%s", strstr(address, "://") ? "" : "https://", address);
    struct endpoint endpoint = { 0 };
    struct error err;

    if (!url_parse(NULL, text, &endpoint.url, &err)) {
        inspection_fail(inspection, "correct that address", "%s has a malformed address: %s", file,
                        error_message(&err).text);
        return NULL;
    }
    endpoint.file = xstrdup(file);
    inspection->endpoints = xresize(inspection->endpoints, inspection->count + 1, sizeof endpoint);
    inspection->endpoints[inspection->count] = endpoint;
    return &inspection->endpoints[inspection->count++];
}

bool inspection_trust(struct inspection *inspection, struct endpoint *endpoint, const char *path)
{
    AUTO(drop_str) char *pem = NULL;
    struct fingerprint ignored;
    struct error err;
    unsigned count;

    if (root_read(inspection->root, path, &pem, &err) &&
        (pem || fail(&err, ERR_NOT_FOUND, "it does not exist")) &&
        trust_read(pem, &endpoint->ca, &ignored, &count, &err))
        return true;
    return inspection_fail(inspection, endpoint->is_ours ? NULL : "put the CA's certificate there",
                           "%s is the CA for %s, but %s", path, endpoint->url.authority,
                           error_message(&err).text);
}

bool inspection_trust_folder(struct inspection *inspection, struct endpoint *endpoint,
                             const char *folder)
{
    AUTO(drop_str) char *own = xformat("%s/%s", folder, endpoint->url.authority);

    return inspection_trust_all(inspection, endpoint, own);
}

bool inspection_trust_all(struct inspection *inspection, struct endpoint *endpoint,
                          const char *folder)
{
    AUTO(strings_drop) struct strings files = { 0 };

    root_list(inspection->root, folder, "*.crt", &files);
    for (size_t i = 0; i < files.count; i++) {
        endpoint->is_ours |= text_ends_with(files.items[i], "/" CA_FILE_NAME);
        if (!inspection_trust(inspection, endpoint, files.items[i]))
            return false;
    }
    return true;
}

bool inspection_read(struct inspection *inspection, const char *path, char **text)
{
    struct error err;

    if (!root_read(inspection->root, path, text, &err))
        return inspection_fail(inspection, "make it a readable text file, or run this as root",
                               "%s", error_message(&err).text);
    if (!*text)
        *text = xstrdup("");
    return true;
}

bool inspection_read_toml(struct inspection *inspection, const char *path, struct toml *out)
{
    AUTO(drop_secret) char *text = NULL;
    struct error err;

    return inspection_read(inspection, path, &text) &&
           (toml_parse(text, out, &err) ||
            inspection_fail(inspection, "correct that line",
                            "%s is not valid TOML, so none of it applies: %s", path,
                            error_message(&err).text));
}

void inspection_drop(struct inspection *inspection)
{
    for (size_t i = 0; i < inspection->count; i++) {
        url_drop(&inspection->endpoints[i].url);
        free(inspection->endpoints[i].file);
        buf_drop(&inspection->endpoints[i].ca);
    }
    free(inspection->endpoints);
    *inspection = (struct inspection){ .root = inspection->root, .repo = inspection->repo };
}

struct mirror mirror_alias(const struct mirror *mirror, size_t index, char **url)
{
    const char *address = mirror->aliases.items[index];

    *url = xformat("https://%s", address);
    return (
        struct mirror){ .url = *url, .address = address, .secure = true, .ca = mirror->alias_ca };
}

const char *mirror_shared_ca(const struct mirror *mirror)
{
    return mirror->ca ?: mirror->alias_ca;
}

void plan_certs_folder(const struct mirror *mirror, struct setup *setup, const char *folder)
{
    AUTO(drop_str) char *path = xformat("%s/%s/" CA_FILE_NAME, folder, mirror->address);
    AUTO(drop_str) char *pattern = xformat("%s/*/" CA_FILE_NAME, folder);
    AUTO(strings_drop) struct strings earlier = { 0 };

    setup_put(setup, path, mirror->ca);
    for (size_t i = 0; i < mirror->aliases.count; i++) {
        AUTO(drop_str)
        char *other = xformat("%s/%s/" CA_FILE_NAME, folder, mirror->aliases.items[i]);

        setup_put(setup, other, mirror->alias_ca);
    }
    root_glob(setup->root, pattern, &earlier);
    for (size_t i = 0; i < earlier.count; i++)
        setup_put(setup, earlier.items[i], NULL);
}

void undo_own_files(struct setup *setup, const char *pattern)
{
    AUTO(strings_drop) struct strings files = { 0 };

    if (!setup_is_refused(setup))
        root_glob(setup->root, pattern, &files);
    for (size_t i = 0; i < files.count; i++)
        setup_put(setup, files.items[i], NULL);
}

struct repo_text host_as_prefix(const char *host)
{
    struct repo_text prefix;
    struct error ignored;

    TEXT_COPY(prefix.text, host);

    char *colon = strrchr(prefix.text, ':');
    if (colon)
        *colon = '_';
    if (!name_check(prefix.text, &ignored))
        *prefix.text = '\0';
    return prefix;
}
