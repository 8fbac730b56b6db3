#include "tests/unit/check.h"

#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/file.h"
#include "registry/config/schema.h"
#include "registry/config/tree.h"

/* The tests run in this folder. The config file is etc/c.yaml, beside the files that it names. */
static char folder[] = "/tmp/stowage-config-XXXXXX";
static struct buf example, manual;

static void write_file(const char *path, const char *bytes, size_t length)
{
    FILE *file = must(fopen(path, "w"));

    assert_int_equal(fwrite(bytes, 1, length, file), length);
    assert_int_equal(fclose(file), 0);
}

/* `variables` is "A=1 B=2", and replaces the whole environment. */
static void set_environment(const char *variables)
{
    AUTO(drop_str) char *copy = xformat("HOME=/home/me %s", variables ? variables : "");

    clearenv();
    for (char *rest = copy; rest && *rest;) {
        const char *name = strsep(&rest, "=");

        setenv(name, strsep(&rest, " "), true);
    }
}

static struct config *load_bytes(const char *bytes, size_t length, struct error *err)
{
    write_file("etc/c.yaml", bytes, length);
    return config_load(&(struct config_source){ .path = "etc/c.yaml" }, err);
}

static struct config *load(const char *yaml, struct error *err)
{
    yaml = *yaml ? yaml : "{}"; /* an empty file draws a warning */
    return load_bytes(yaml, strlen(yaml), err);
}

static struct config *load_valid(const char *yaml)
{
    struct error err;
    struct config *config = load(yaml, &err);

    if (!config)
        check_failed(yaml, error_message(&err).text, "a config");
    return config;
}

static void add_text(struct buf *out, const char *key, const char *text)
{
    const char *inside = text ? text_after(text, folder) : NULL;

    if (text)
        buf_printf(out, " %s=%s", key, inside ? inside + 1 : text);
}

static void add_list(struct buf *out, const char *key, const struct strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        add_text(out, key, list->items[i]);
}

static void add_upstream(struct buf *out, const struct config_upstream *upstream)
{
    buf_printf(out, " [%s", upstream->name);
    add_text(out, "url", upstream->url);
    add_text(out, "prefix", upstream->prefix);
    add_text(out, "user", upstream->username);
    add_text(out, "password", upstream->password);
    add_text(out, "file", upstream->password_file);
    add_text(out, "docker", upstream->docker_config);
    add_text(out, "helper", upstream->credential_helper);
    add_text(out, "proxy", upstream->proxy);
    add_list(out, "repo", &upstream->repositories);
    add_list(out, "resolve", &upstream->resolve);
    buf_printf(out, " x%u]", upstream->connections);
}

/* The settings on one line, for tables to quote from. */
static char *describe(const struct config *config)
{
    static const char *const anonymous[] = { "default", "none", "pull", "push" };
    struct buf out = { 0 };

    buf_printf(&out, "listen=%s:%u max=%" PRIu64 " log=%d,%d",
               config->listen_host ? config->listen_host : "", config->listen_port,
               config->max_size, config->log_format, config->log_level);
    add_text(&out, "data", config->data_dir);
    add_text(&out, "path", config->path_prefix);
    add_text(&out, "cert", config->tls.cert);
    add_text(&out, "key", config->tls.key);
    add_list(&out, "name", &config->tls.names);
    add_text(&out, "htpasswd", config->auth.htpasswd);
    add_text(&out, "anonymous", anonymous[config->auth.anonymous]);
    for (size_t i = 0; i < config->auth.rule_count; i++) {
        add_list(&out, "user", &config->auth.rules[i].users);
        add_list(&out, "repo", &config->auth.rules[i].repositories);
        buf_printf(&out, " allow=%u", config->auth.rules[i].allow);
    }
    add_text(&out, "default", config->default_upstream);
    for (size_t i = 0; i < config->preload_count; i++) {
        add_text(&out, "preload", config->preload[i].image);
        add_list(&out, "platform", &config->preload[i].platforms);
    }
    buf_add_str(&out, " {");
    for (size_t i = 0; i < config->upstream_count; i++)
        add_upstream(&out, &config->upstreams[i]);
    buf_add_str(&out, " }");
    add_list(&out, "warning", &config->warnings);
    buf_add_str(&out, ".");
    return buf_take(&out);
}

struct config_case {
    const char *yaml;
    const char *wanted; /* a part of the description, or after a "!" of the error */
    const char *variables;
};

static void check_case(const struct config_case *row)
{
    set_environment(row->variables);

    struct error err;
    AUTO(config_drop) struct config *config = load(row->yaml, &err);
    AUTO(drop_str) char *got = config ? describe(config) : xformat("!%s", error_message(&err).text);
    bool fails = *row->wanted == '!';

    if (fails == (config != NULL))
        check_failed(row->yaml, got, row->wanted);
    check_holds(row->yaml, got, row->wanted + fails);
    if (strstr(got, "s3cret"))
        check_failed(row->yaml, got, "no secret");
    set_environment(NULL);
}

#define HOST(settings) "upstreams:\n  a.test: {" settings "}"

static void defaults_are_as_documented(UNUSED void **state)
{
    AUTO(config_drop) struct config *config = load_valid("");
    const struct config_limits *limits = &config->limits;

    assert_null(config->listen_host);
    assert_int_equal(config->listen_port, 5000);
    assert_int_equal(config->max_size, 0);
    assert_int_equal(config->log_level, LOG_INFO);
    assert_int_equal(config->auth.anonymous, ANONYMOUS_DEFAULT);
    assert_int_equal(config->auth.token_ttl, HOUR);
    assert_int_equal(limits->connections, 4096);
    assert_int_equal(limits->upstream_connections, 32);
    assert_int_equal(limits->uploads, 256);
    assert_int_equal(limits->header_timeout, 10 * SECOND);
    assert_int_equal(limits->idle_timeout, 2 * MINUTE);
    assert_int_equal(limits->upstream_timeout, 15 * SECOND);
    assert_int_equal(limits->upload_timeout, 24 * HOUR);
    assert_int_equal(limits->drain_timeout, 25 * SECOND);
    assert_int_equal(limits->scrub_rate, 8 * MIB);
    assert_null(config->default_upstream);
    assert_int_equal(config->upstream_count, 8);
    assert_int_equal(config->warnings.count, 0);
    assert_string_equal(config->data_dir,
                        geteuid() == 0 ? "/var/lib/stowage" : "/home/me/.local/share/stowage");
}

static void files_are_read_as_people_write_them(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "# nothing\n", "listen=:5000" },
        { "\n", "warning=etc/c.yaml: the file is empty" },
        { "\xef\xbb\xbflisten: 80\r\nmax_size: 200 GB\r\n", "listen=:80 max=200000000000" },
        { "---\n---\nlisten: \"[::1]:80\"\n...\n---\n", "listen=::1:80" },
        { "{\"listen\": 80, \"log\": {\"format\": \"JSON\"}}", "listen=:80 max=0 log=1,1" },
        { "listen:\nmax_size: \"\"\ntls: ~\nauth:\nlimits: {}", "listen=:5000 max=0" },
        { "data_dir: ./store/", "data=etc/store " },
        { "data_dir: ~/store", "data=/home/me/store " },
        { "tls: {cert: ca.crt, key: ca.key}", "cert=etc/ca.crt key=etc/ca.key" },
        { "tls:\n  names: A.lan, a.lan, ::1", "name=a.lan name=::1 anon" },
        { "auth: {htpasswd: users.htpasswd}", "anonymous=none" },
        { "auth: {htpasswd: users.htpasswd, anonymous: pull}", "anonymous=pull" },
        { "auth: {token_ttl: 5m, rules: []}", "anonymous=default" },
        { "auth: {htpasswd: }", "warning=etc/c.yaml:1: htpasswd is empty" },
        { "auth:\n  htpasswd: users.htpasswd\n  rules: [{users: ci, allow: [pull, delete]}]",
          "user=ci repo=* allow=5" },
        { "upstreams: {}", "{ }." },
        { "upstreams:", "{ } warning=etc/c.yaml:1: upstreams is empty" },
        { "upstreams:\n  Docker.IO:", "{ [docker.io url=https://registry-1.docker.io x4] }" },
        { "upstreams: [a.test, \"*.b.test\"]", "{ [a.test url=https://a.test x4] [*.b.test x4] }" },
        { "upstreams:\n  http://a.test:5000/:", "[a.test:5000 url=http://a.test:5000 x4]" },
        { "upstreams:\n  docker.io: {repositories: [ubuntu, a/b, \"c*\"]}",
          "repo=library/ubuntu repo=a/b repo=c*" },
        { "default_upstream: A.b.test\nupstreams: \"*.b.test\"", "default=a.b.test" },
        { "upstreams:\n  a.test: &a {proxy: none, connections: 2}\n  b.test: *a\n"
          "  c.test: {connections: 3, <<: *a}",
          "b.test proxy=none x2] [c.test url=https://c.test proxy=none x3]" },
        { HOST("url: \"http://b.test/v2/\", resolve: \"[::1]\""), "url=http://b.test resolve=::1" },
        { HOST("username: 007, password: \" 0x1 \\n\""), "user=007 password= 0x1  x4" },
        { HOST("username: me, password_file: ngc.key"), "file=etc/ngc.key" },
        { HOST("docker_config: ."), "docker=etc/./config.json" },
        { HOST("credential_helper: docker-credential-gcr"), "helper=gcr" },
        { HOST("skip_verify: yes"), "warning=etc/c.yaml:2: skip_verify lets anyone" },
        { "upstreams: {\"*.b.test\": {credential_helper: gcr}}", "[*.b.test helper=gcr x4]" },
        { "upstreams: {\"*\": {url: b.test, username: me, password: pw, resolve: \"::1\"}}",
          "[* url=https://b.test user=me" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void a_prefix_is_path_parts(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { HOST("prefix: hub"), "prefix=hub x4" },
        { HOST("prefix: /mirrors/hub/"), "prefix=mirrors/hub x4" },
        { HOST("prefix: Hub"), "!cannot start a repository name" },
        { HOST("prefix: a/../b"), "!cannot start a repository name" },
        { "path_prefix: a/B/", "path=/a/B " },
        { "path_prefix: /", "path= " },
        { "path_prefix: /a/..", "!not a plain path" },
        { "path_prefix: /a?b", "!not a plain path" },
        { HOST("prefix: /"), "!cannot start a repository name" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void extra_upstreams_add_to_the_others(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "extra_upstreams: [a.test]", "mcr.microsoft.com x4] [a.test url=https://a.test x4] }." },
        { "extra_upstreams: {index.docker.io: {username: me, password: pw}}",
          "user=me password=pw x4] [ghcr.io " },
        { HOST("url: b.test, connections: 2") "\nextra_upstreams: {a.test: {connections: 3}}",
          "{ [a.test url=https://b.test x3] }." },
        { HOST("") "\nextra_upstreams: [\"http://a.test\"]", "{ [a.test url=http://a.test x4] }." },
        { "upstreams:\nextra_upstreams: a.test", "{ [a.test url=https://a.test x4] }." },
        { "\nextra_upstreams: {ghcr.io: {username: me}}", "!c.yaml:2: username needs password" },
        { "extra_upstreams: {ghcr.io: yes}", "!expected keys under a host" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void preload_takes_names_and_platforms(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "preload: [ubuntu:24.04, ghcr.io/a/b]", "preload=ubuntu:24.04 preload=ghcr.io/a/b {" },
        { "preload: a, b", "preload=a preload=b {" },
        { "preload:\n- image: a\n  platforms: x86_64, linux/arm/v7",
          "preload=a platform=linux/amd64 platform=linux/arm/v7 {" },
        { "\npreload: [a.test/app]", "warning=etc/c.yaml:2: a.test/app cannot be preloaded" },
        { "preload:\n- a\n- Team/app", "!c.yaml:3: image: repository name" },
        { "preload:\n- team/app v2", "!not one image's name" },
        { "preload: [\"me:s3cret@a.test/app\"]", "!not one image's name" },
        { "preload: [{platforms: all}]", "!has no image" },
        { "preload: [{image: a, platforms: linux/}]", "!not a platform" },
        { "preload: {image: a}", "!preload takes a list" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void utf16_is_read_in_either_order(UNUSED void **state)
{
    for (int form = 0; form < 4; form++) {
        bool big = form & 1, marked = form & 2;
        AUTO(buf_drop) struct buf bytes = { 0 };
        struct error err;

        buf_add(&bytes, big ? "\xfe\xff" : "\xff\xfe", marked ? 2 : 0);
        for (const char *at = "listen: 80\r\n"; *at; at++)
            buf_add(&bytes, (char[]){ 0, *at, 0 } + !big, 2);

        AUTO(config_drop) struct config *config = load_bytes(bytes.data, bytes.length, &err);
        assert_int_equal(config ? config->listen_port : 0, 80);
    }
}

static void syntax_errors_give_the_line_and_the_fix(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "tls:\n\trequired: true", "!forbids tabs" },
        { "listen: [::1]:5000", "!put an IPv6 address in quotes" },
        { "upstreams:\n  *.pkg.dev: {}", "!starts with * or & in quotes" },
        { "```yaml\nlisten: 80\n```", "!belong to Markdown" },
        { "\nlisten: \"80\nmax_size: 1G\n", "!c.yaml:2: not valid YAML" },
        { "\n\n# caf\xe9 \n", "!c.yaml:3: " },
        { "tls:\n\xc2\xa0\xc2\xa0required: true", "!c.yaml:2: this line has a no-break space" },
        { "data_dir: \u201c/srv\u201d", "!curly quotes" },
        { "data_dir: \"/srv\\0x\"", "!NUL" },
        { "listen: {{ port }}", "!fill in any {{ template }}" },
        { "listen: 1\n\nlisten: 2", "!c.yaml:3: \"listen\" is already set on line 1" },
        { "listen: 1\n---\nmax_size: 1G", "!c.yaml:3: a second YAML document" },
        { "a: &a [*a]", "!no such anchor" },
        { "a: [[[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]]", "!limit of 16 levels" },
        { "a: &a [1,1,1,1,1,1,1,1]\nb: &b [*a,*a,*a,*a,*a,*a,*a,*a]\n"
          "c: &c [*b,*b,*b,*b,*b,*b,*b,*b]\nd: &d [*c,*c,*c,*c,*c,*c,*c,*c]\ne: [*d,*d,*d,*d]",
          "!c.yaml:5: past the limit of 16384" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void unknown_keys_get_a_suggestion(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "\nlisetn: 80",
          "!c.yaml:2: unknown key \"lisetn\" at the top level; the nearest is \"listen\"" },
        { "maxSize: 1G", "!nearest is \"max_size\"" },
        { "port: 80", "!nearest is \"listen\"" },
        { "upstream: {}", "!nearest is \"upstreams\"" },
        { "tls: {certificate: x}", "!nearest is \"cert\"" },
        { "log: {zzz: 1}", "!(valid: format, level)" },
        { HOST("insecure: true"), "!nearest is \"skip_verify\"" },
        { "htpasswd: x", "!\"htpasswd\" belongs under auth" },
        { "log_level: info", "!\"level\" belongs under log" },
        { "tls.cert: x", "!\"cert\" belongs under tls" },
        { "tag_ttl: 5m", "!belongs under a host in upstreams" },
        { "limits: {max_size: 1G}", "!\"max_size\" belongs at the top level" },
        { "upstreams:\nghcr.io:", "!a host belongs directly under upstreams" },
        { "upstreams:\n  a.test:\n  zstd: true", "!c.yaml:3: zstd is a setting, not a host" },
        { "version: 0.1\nstorage: {filesystem: {}}", "!config.yml of distribution" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void bad_values_name_their_key(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "\nmax_size: 200", "!c.yaml:2: max_size: 200 is too small; use a value from 4MiB" },
        { HOST("connections: 33"), "!connections: 33 is too large; use a value from 1 to 32" },
        { "limits: {uploads: 4294967297}", "!too large" },
        { "limits: {uploads: -1}", "!not a count" },
        { "limits: {idle_timeout: 0}", "!too small" },
        { "log: {level: loud}", "!use one of debug, info, warn, error" },
        { "log: {level: \uff49nfo}", "!not ASCII" },
        { "listen: [80]", "!listen takes plain text here, not a list" },
        { "tls: true", "!expected keys under tls" },
        { "- listen: 80", "!expected keys at the top level, not a list" },
        { "tls:\n  names:\n    - a.lan\n    - b_lan:80", "!c.yaml:4: names: \"b_lan:80\"" },
        { "tls: {names: {a: b}}", "!names takes a list" },
        { "tls: {names: [~]}", "!names has an empty item" },
        { "auth: {htpasswd: gone}", "!/etc/gone does not exist" },
        { "auth: {htpasswd: /}", "!htpasswd: / is a folder" },
        { "auth: {rules: {users: a}}", "!rules takes a list" },
        { "data_dir: ca.crt", "!is a file; name a folder" },
        { HOST("credential_helper: ./ca.crt"), "!cannot run" },
        { HOST("repositories: []"), "!repositories is empty" },
        { HOST("repositories: Team/*"), "!lowercase" },
        { HOST("resolve: b.test"), "!not an IP address" },
        { "upstreams:\n  - a.test: {}", "!drop the dashes" },
        { "upstreams:\n  docker.io:\n  index.docker.io:443:",
          "!c.yaml:3: upstream "
          "\"index.docker.io:443\" is docker.io, which is already listed" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void keys_are_checked_against_each_other(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "tls:\n  cert: ca.crt", "!c.yaml:2: cert needs key" },
        { "tls: {ca_key: ca.key}", "!ca_key needs ca_cert" },
        { "tls: {cert: ca.crt, key: ca.key, ca_cert: ca.crt, ca_key: ca.key}",
          "!ca_cert cannot be used with cert" },
        { "auth: {anonymous: none}", "!add htpasswd" },
        { "auth: {rules: [{users: a, allow: pull}]}", "!rules needs htpasswd" },
        { "auth: {rules: [{allow: pull}]}", "!has no users" },
        { "auth: {rules: [{users: a}]}", "!allows nothing" },
        { "default_upstream: a.test", "!not among the upstreams" },
        { "default_upstream: \"*\"", "!name one host" },
        { HOST("client_cert: ca.crt"), "!client_cert needs client_key" },
        { HOST("ca_file: ca.crt, skip_verify: on"), "!cannot be used with ca_file" },
        { HOST("username: me"), "!username needs password or password_file" },
        { HOST("password: s3cret"), "!password needs username" },
        { HOST("username: me, password: s3cret, password_file: ngc.key"),
          "!password_file cannot be used with password" },
        { HOST("username: me, passthrough: true"), "!username cannot be used with passthrough" },
        { HOST("credential_helper: a, passthrough: true"), "!passthrough cannot be used with" },
        { "upstreams: {\"*.a.test\": {skip_verify: true}}", "!cannot take skip_verify" },
        { "upstreams: {\"*.a.test\": {resolve: 127.0.0.1}}", "!cannot take resolve" },
        { "upstreams: {\"*\": {username: me, password: s3cret}}", "!would go to any host" },
        { "upstreams: {\"*a.test\": {credential_helper: a}}", "!would go to any host" },
        { "upstreams: {\"a.b.*\": {docker_config: config.json}}", "!would go to any host" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void errors_never_show_a_secret(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { HOST("password: *s3cret"), "!starts with * in quotes" },
        { HOST("password: !s3cret x"), "!starts with ! in quotes" },
        { HOST("password: @s3cret"), "!in quotes" },
        { HOST("password: [s3cret]"), "!plain text" },
        { HOST("password: a,s3cret"), "!a comma cuts a value short" },
        { HOST("password:s3cret"), "!a colon and then a space" },
        { HOST("pasword=s3cret"), "!nearest is \"password\"" },
        { HOST("username: \"me:s3cret\""), "!write the name alone" },
        { HOST("password_file: s3cret"), "!use the key password" },
        { HOST("ca_file: \"https://me:s3cret@a.test/ca\""), "!looks like a URL" },
        { "upstreams:\n  a.test:\n    password:s3cret", "!a space after the colon" },
        { "upstreams:\n  a.test:\n    zstd: on\n      password:s3cret", "!neither true" },
        { "upstreams:\n  https://me:s3cret@a.test:", "!use username and password" },
        { "https://me:s3cret@a.test:", "!unknown key" },
        { "tls:\n  key: |\n    -----BEGIN\n    s3cret", "!a file's content" },
        { "auth: {htpasswd: \"me:$2y$s3cret\"}", "!a file's content" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void variables_win_over_the_file(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "listen: 1\nmax_size: 1G", "listen=:2 max=2000000000 log=1,3",
          "STOWAGE_LISTEN=2 STOWAGE_MAX_SIZE=2G STOWAGE_LOG_FORMAT=json STOWAGE_LOG_LEVEL=error" },
        { "listen: 1", "listen=:1", "STOWAGE_LISTEN=" },
        { "", "listen=:2", "STOWAGE_LISTEN=2 REGISTRY_HTTP_ADDR=:3" },
        { "", "data=here ", "STOWAGE_DATA_DIR=here STATE_DIRECTORY=/a" },
        { "", "data=/a ", "STATE_DIRECTORY=/a:/b" },
        { "tls: {key: ca.key, names: a}", "cert=etc/ca.crt key=etc/ca.key name=b name=c ",
          "STOWAGE_TLS_CERT=etc/ca.crt STOWAGE_TLS_NAMES=b,c" },
        { "", "htpasswd=etc/users.htpasswd anonymous=push",
          "STOWAGE_HTPASSWD=etc/users.htpasswd STOWAGE_ANONYMOUS=push" },
        { "", "{ }.", "STOWAGE_UPSTREAMS=none" },
        { "upstreams: {a.test: {connections: 2}, b.test: }",
          "default=c.test { [a.test url=http://a.test x2] [c.test url=https://c.test x4] }.",
          "STOWAGE_UPSTREAMS=http://a.test,c.test STOWAGE_DEFAULT_UPSTREAM=c.test" },
        { "", "!STOWAGE_MAX_SIZE: max_size: \"lots\" is not a size", "STOWAGE_MAX_SIZE=lots" },
        { "", "!STOWAGE_TLS_KEY: key needs cert", "STOWAGE_TLS_KEY=etc/ca.key" },
        { "tls: 1", "!expected keys under tls", "STOWAGE_TLS_NAMES=a" },
        { HOST(""), "x4] } warning=STOWAGE_PORT: Stowage has no such variable", "STOWAGE_PORT=80" },
        { "", "x4] }.",
          "STOWAGE_SERVER=x STOWAGE_PORT=tcp://192.0.2.1:5000 REGISTRY_PORT_5000_TCP=x "
          "STOWAGE_PORT_5000_TCP_ADDR=x REGISTRY_PORT_53_UDP_PORT=53 STOWAGE_SERVICE_HOST=x "
          "STOWAGE_HEADLESS_SERVICE_PORT=5000 STOWAGE_SERVICE_PORT_HTTP=5000" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void variables_of_registry_2_are_honoured(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { "", "listen=0.0.0.0:443 max=0 log=1,2 data=/r cert=etc/ca.crt key=etc/ca.key",
          "REGISTRY_HTTP_ADDR=0.0.0.0:443 REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY=/r "
          "REGISTRY_HTTP_TLS_CERTIFICATE=etc/ca.crt REGISTRY_HTTP_TLS_KEY=etc/ca.key "
          "REGISTRY_LOG_FORMATTER=json REGISTRY_LOG_LEVEL=warning" },
        { "upstreams: {}", "htpasswd=etc/users.htpasswd anonymous=none { }.",
          "REGISTRY_AUTH=htpasswd REGISTRY_AUTH_HTPASSWD_REALM=r "
          "REGISTRY_AUTH_HTPASSWD_PATH=etc/users.htpasswd" },
        { "",
          "default=docker.io { [docker.io url=https://registry-1.docker.io user=me password=pw x4] "
          "}.",
          "REGISTRY_PROXY_REMOTEURL=https://registry-1.docker.io REGISTRY_PROXY_USERNAME=me "
          "REGISTRY_PROXY_PASSWORD=pw" },
        { HOST("connections: 2"), "default=a.test { [a.test url=http://a.test/x x2] }",
          "REGISTRY_PROXY_REMOTEURL=http://a.test/x/" },
        { "", "warning=REGISTRY_HTTP_SECRET: ", "REGISTRY_HTTP_SECRET=s3cret" },
        { "", "!REGISTRY_AUTH: Stowage takes only htpasswd logins", "REGISTRY_AUTH=token" },
        { "", "!set REGISTRY_STORAGE_S3_BUCKET", "REGISTRY_STORAGE=s3" },
        { "", "!REGISTRY_STORAGE_S3_SECRETKEY: s3 has no bucket",
          "REGISTRY_STORAGE_S3_SECRETKEY=s3cret" },
        { "s3: {bucket: images}", "!sets no ACL", "REGISTRY_STORAGE_S3_OBJECTACL=public-read" },
        { "s3: {bucket: images}", "!both access_key and secret_key",
          "REGISTRY_STORAGE_S3_SECRETKEY=s3cret" },
        { "s3: {bucket: images}", "!AWS_REGION: ", "AWS_REGION=a.test/" },
        { "s3: {bucket: \"s3://images\"}", "!write only the bucket's name" },
        { "s3: {bucket: images, prefix: a/../b}", "!without . or .." },
        { "s3: {bucket: images}\nlimits: {upload_timeout: 1s}", "!use 4s or more" },
        { "", "!set REGISTRY_PROXY_REMOTEURL", "REGISTRY_PROXY_PASSWORD=s3cret" },
        { "", "!REGISTRY_PROXY_REMOTEURL: a login", "REGISTRY_PROXY_REMOTEURL=me:s3cret@a.test" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

#define ISSUER(settings, rule) \
    "auth:\n  oidc: [{name: ci, " settings "}]\n  rules: [{allow: [push], " rule "}]"
#define LAN "issuer: 'https://ci.test', audience: a"
#define GITHUB(claims)                                                           \
    ISSUER("issuer: 'https://token.actions.githubusercontent.com', audience: a", \
           "issuer: ci, claims: {" claims "}")

static void no_mistake_in_logins_leaves_the_server_open(UNUSED void **state)
{
    static const struct config_case cases[] = {
        { ISSUER(LAN, "issuer: ci, claims: {sub: x}"), "anonymous=none" },
        { "tls: {client_cas: missing.crt}", "!does not exist" },
        { "tls: {client_cas: [ca.crt]}", "anonymous=none" },
        { "", "anonymous=none", "REGISTRY_HTTP_TLS_CLIENTCAS=etc/ca.crt" },
        { "auth:\ntls:", "anonymous=none", "REGISTRY_HTTP_TLS_CLIENTCAS=[etc/ca.crt]" },
        { "", "!it takes a list of files", "REGISTRY_HTTP_TLS_CLIENTCAS={a}" },
        { "", "!verifies every client certificate",
          "REGISTRY_HTTP_TLS_CLIENTCAS=etc/ca.crt "
          "REGISTRY_HTTP_TLS_CLIENTAUTH=request-client-cert" },
        { "", "!set auth.oidc in the config file", "STOWAGE_OIDC_ISSUER=x" },
        { "auth: {oidc: []}", "oidc is empty, so anyone may pull" },
        { "tls: {client_cas: []}", "client_cas is empty, so anyone may pull" },
        { "tls: {client_auth: required}", "!client_cas" },
        { "tls: {client_cas: [ca.crt], client_auth: with_password}", "!needs auth.htpasswd" },
        { ISSUER("issuer: 'https://ci.test'", "users: [a]"), "!has no audience" },
        { ISSUER("issuer: 'http://ci.test', audience: a", "users: [a]"), "!an https URL" },
        { ISSUER(LAN, "users: ['*']"), "!no rule is for the issuer ci" },
        { ISSUER(LAN, "issuer: ci"), "!an issuer but no claims" },
        { ISSUER(LAN, "claims: {sub: x}"), "!claims but no issuer" },
        { ISSUER(LAN, "issuer: cd, claims: {sub: x}"), "!no item of oidc has the name cd" },
        { ISSUER(LAN, "issuer: ci, claims: {sub: }"), "!the claim sub has no value" },
        { ISSUER(LAN, "issuer: ci, claims: {sub: []}"), "!the claim sub has no value" },
        { ISSUER(LAN, "certificates: [a]"), "!they are not logins" },
        { GITHUB("repository_owner: acme"), "anonymous=none" },
        { GITHUB("sub: 'repo:acme/app:*'"), "anonymous=none" },
        { GITHUB("ref: refs/heads/main"), "!anyone with an account" },
        { GITHUB("repository: ['acme/*', 'acme*']"), "!anyone with an account" },
        { GITHUB("actor: ann, job_workflow_ref: acme/ci/x"), "!anyone with an account" },
        { "quotas: [{repositories: [a/*]}]", "!needs repositories and max_size" },
        { "immutable_tags: [{}]", "!is empty" },
        { "immutable_tags: [{tags: ['^v[0-9]+$']}]", "!not a regular expression" },
    };

    FOR_EACH (row, cases)
        check_case(row);
}

static void flags_win_over_variables(UNUSED void **state)
{
    struct config_source source = { .listen = "3", .data_dir = "flag" };
    struct error err;

    write_file("etc/c.yaml", "max_size: 1G", 12);
    set_environment("STOWAGE_CONFIG=etc/c.yaml STOWAGE_LISTEN=2 STOWAGE_DATA_DIR=/variable");
    AUTO(config_drop) struct config *config = must(config_load(&source, &err));
    AUTO(drop_str) char *got = describe(config);
    check_holds("flags", got, "listen=:3 max=1000000000 log=0,1 data=flag ");

    assert_null(config_load(&(struct config_source){ .listen = "x" }, &err));
    check_holds("x", error_message(&err).text, "--listen: ");
    assert_null(config_load(&(struct config_source){ .path = "gone.yaml" }, &err));
    check_holds("gone.yaml", error_message(&err).text, "gone.yaml does not exist");
    set_environment(NULL);
}

static void counts_and_sizes_are_limited(UNUSED void **state)
{
    AUTO(buf_drop) struct buf yaml = { 0 };

    buf_add_str(&yaml, "upstreams:\n");
    for (int i = 0; i < CONFIG_MAX_UPSTREAMS; i++)
        buf_printf(&yaml, "  h%d.test:\n", i);
    check_case(&(struct config_case){ yaml.data, "[h255.test" });
    buf_add_str(&yaml, "  more.test:\n");
    check_case(&(struct config_case){ yaml.data, "!limit of 256 upstreams" });
    memset(buf_extend(&yaml, TREE_MAX_SIZE), '#', TREE_MAX_SIZE);
    check_case(&(struct config_case){ yaml.data, "!larger than the limit of 1.0 MiB" });
}

static void a_host_finds_its_own_entry_or_the_longest_pattern(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "a.b.test", "a.b.test" }, { "x.y.b.test", "*.b.test" }, { "b.test", "*.test" },
        { "b.test:5000", "none" },  { "ghcr.io", "none" },
    };
    AUTO(config_drop) struct config *config = load_valid("upstreams: '*.test,*.b.test,a.b.test'");
    AUTO(config_drop) struct config *held = config_ref(config);

    config_drop(&config);
    FOR_EACH (row, cases) {
        const struct config_upstream *found = config_find_upstream(held, row->input);

        check_text(row->input, found ? found->name : "none", row->wanted);
    }
}

static void the_example_sets_the_defaults(UNUSED void **state)
{
    AUTO(config_drop) struct config *shipped = load_valid(example.data);
    AUTO(config_drop) struct config *empty = load_valid("");
    AUTO(drop_str) char *got = describe(shipped);
    AUTO(drop_str) char *wanted = describe(empty);

    check_text("config.example", got, wanted);
    assert_memory_equal(&shipped->limits, &empty->limits, sizeof empty->limits);
}

/* Switches on each "#key" line that does not hold `except`. Prose has a space after its #. */
static char *uncomment(const char *except)
{
    AUTO(drop_str) char *copy = xstrdup(example.data);
    struct buf out = { 0 };

    for (char *rest = copy; rest;) {
        const char *line = strsep(&rest, "\n");
        int indent = (int)strspn(line, " ");
        bool enable = line[indent] == '#' && line[indent + 1] > ' ' && !strstr(line, except);

        buf_printf(&out, "%.*s%s\n", indent, line, line + indent + enable);
    }
    return buf_take(&out);
}

static void the_commented_examples_load_too(UNUSED void **state)
{
    AUTO(drop_str) char *with_certificate = uncomment(": ca.");
    AUTO(drop_str) char *with_ca = uncomment(": server.");

    check_case(&(struct config_case){ with_certificate, "cert=etc/server.crt" });
    check_case(
        &(struct config_case){ with_ca, "[harbor.lan url=https://harbor.lan prefix=hub x4] }." });
}

static void check_documented(const struct section *section)
{
    for (const struct setting *setting = section->settings; setting->key; setting++) {
        AUTO(drop_str) char *as_key = xformat("%s:", setting->key);
        AUTO(drop_str) char *as_code = xformat("`%s`", setting->key);

        check_holds("config.example", example.data, as_key);
        check_holds("configuration.md", manual.data, as_code);
        if (setting->max)
            check_holds("configuration.md", manual.data, setting->max);
        if (setting->section)
            check_documented(setting->section);
    }
}

static void every_key_is_in_the_example_and_the_manual(UNUSED void **state)
{
    check_documented(&schema_root);
}

static int enter_folder(UNUSED void **state)
{
    static const char *const files[] = {
        "ca.crt",  "ca.key",    "server.crt",  "server.key",     "client.crt",       "client.key",
        "ngc.key", "token.key", "corp-ca.pem", "users.htpasswd", "pull-secret.json", "config.json",
    };
    struct error err;

    if (!file_read(SOURCE_ROOT "/config.example", MIB, &example, &err) ||
        !file_read(SOURCE_ROOT "/docs/configuration.md", MIB, &manual, &err) || !mkdtemp(folder) ||
        chdir(folder) < 0 || mkdir("etc", 0700) < 0)
        return -1;
    FOR_EACH (name, files) {
        AUTO(drop_str) char *path = xformat("etc/%s", *name);

        write_file(path, "", 0);
    }
    set_environment(NULL);
    return 0;
}

static int remove_entry(const char *path, UNUSED const struct stat *st, UNUSED int type,
                        UNUSED struct FTW *walk)
{
    return remove(path);
}

static int remove_folder(UNUSED void **state)
{
    buf_drop(&example);
    buf_drop(&manual);
    return nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_as_documented),
        cmocka_unit_test(files_are_read_as_people_write_them),
        cmocka_unit_test(a_prefix_is_path_parts),
        cmocka_unit_test(extra_upstreams_add_to_the_others),
        cmocka_unit_test(preload_takes_names_and_platforms),
        cmocka_unit_test(utf16_is_read_in_either_order),
        cmocka_unit_test(syntax_errors_give_the_line_and_the_fix),
        cmocka_unit_test(unknown_keys_get_a_suggestion),
        cmocka_unit_test(bad_values_name_their_key),
        cmocka_unit_test(keys_are_checked_against_each_other),
        cmocka_unit_test(errors_never_show_a_secret),
        cmocka_unit_test(variables_win_over_the_file),
        cmocka_unit_test(variables_of_registry_2_are_honoured),
        cmocka_unit_test(no_mistake_in_logins_leaves_the_server_open),
        cmocka_unit_test(flags_win_over_variables),
        cmocka_unit_test(counts_and_sizes_are_limited),
        cmocka_unit_test(a_host_finds_its_own_entry_or_the_longest_pattern),
        cmocka_unit_test(the_example_sets_the_defaults),
        cmocka_unit_test(the_commented_examples_load_too),
        cmocka_unit_test(every_key_is_in_the_example_and_the_manual),
    };

    return cmocka_run_group_tests(tests, enter_folder, remove_folder);
}
