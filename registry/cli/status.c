/* What the status page shows, in a terminal. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/meter.h"
#include "registry/cli/client.h"
#include "registry/cli/output.h"

/* Of each list that has no other end. --json prints all that the server sends. */
#define MAX_ROWS 20
#define MAX_FAILURES 5

#define MAX_COLUMNS 8

/* A section's rows, with tabs between the cells. The server's text holds no tab, since the client
 * has replaced control characters. A row without one is a note, and may be of any width. */
struct section {
    struct strings rows;
    time_t now; /* on the server's clock */
};

struct cell {
    char text[128];
};

PRINTF(1, 2) static struct cell cell(const char *fmt, ...)
{
    struct cell out;
    va_list args;

    va_start(args, fmt);
    vsnprintf(out.text, sizeof out.text, fmt, args);
    va_end(args);
    return out;
}

PRINTF(2, 3) static void add_row(struct section *section, const char *fmt, ...)
{
    AUTO(drop_str) char *row = NULL;
    va_list args;

    va_start(args, fmt);
    row = xvformat(fmt, args);
    va_end(args);
    strings_add(&section->rows, row);
}

static void print_rows(const struct strings *rows)
{
    int widths[MAX_COLUMNS] = { 0 };

    for (int prints = 0; prints <= 1; prints++) {
        for (size_t i = 0; i < rows->count; i++) {
            const char *at = rows->items[i], *end;

            for (int *width = widths; (end = strchr(at, '\t')); at = end + 1, width++) {
                *width = MAX(*width, (int)(end - at));
                if (prints)
                    printf("%-*.*s  ", *width, (int)(end - at), at);
            }
            if (prints)
                puts(at);
        }
    }
}

static time_t member_time(const json_t *object, const char *key)
{
    struct tm utc = { 0 };

    return strptime(member_text(object, key), "%Y-%m-%dT%H:%M:%SZ", &utc) ? timegm(&utc) : 0;
}

static struct cell duration(uint64_t seconds)
{
    if (seconds < 120)
        return cell("%" PRIu64 " s", seconds);
    return seconds < 7200 ? cell("%" PRIu64 " min", seconds / 60)
                          : cell("%" PRIu64 " h", seconds / 3600);
}

static struct cell age(const struct section *section, const json_t *object, const char *key)
{
    return cell("%s ago", duration((uint64_t)MAX(section->now - member_time(object, key), 0)).text);
}

static struct human_size size(const json_t *object, const char *key)
{
    return human_size(member_count(object, key));
}

static struct cell count(const json_t *object, const char *key)
{
    return json_is_integer(json_object_get(object, key))
               ? cell("%" PRIu64, member_count(object, key))
               : cell("-");
}

static struct cell progress(const json_t *object, const char *done)
{
    if (member_count(object, "size") <= member_count(object, done))
        return cell("%s", size(object, done).text);
    return cell("%s of %s", size(object, done).text, size(object, "size").text);
}

static struct cell sources(const json_t *object)
{
    AUTO(buf_drop) struct buf list = { 0 };

    for (enum byte_source source = 0; source < SOURCE_COUNT; source++) {
        uint64_t bytes = member_count(json_object_get(object, "sources"), source_names[source]);
        double percent = 100.0 * (double)bytes / (double)MAX(member_count(object, "bytes"), 1);

        if (percent > 0.5)
            buf_printf(&list, "%s%s %.0f%%", list.length ? ", " : "",
                       source == SOURCE_STORE ? "disk" : source_names[source], percent);
    }
    return cell("%s", list.data ?: "-");
}

/* The server says "upstream" for a wait on any source. */
static const char *pace(const json_t *object)
{
    const json_t *bytes = json_object_get(object, "sources");
    const char *name = json_member(object, "pace") ?: "-";

    if (!text_equal(name, "upstream"))
        return name;
    for (enum byte_source source = SOURCE_PEER; source < SOURCE_COUNT; source++)
        if (member_count(bytes, source_names[source]) > member_count(bytes, name))
            name = source_names[source];
    return json_member(object, "source") ?: name;
}

/* A whole digest would make each row wrap. */
static int short_length(const char *name)
{
    const char *digest = strchr(name, '@'), *digits = digest ? strchr(digest, ':') : NULL;

    return (int)strnlen(name, digits ? (size_t)(digits - name) + 13 : SIZE_MAX);
}

#define SHORTENED(name) short_length(name), name

static void add_upstream(struct section *section, const json_t *item)
{
    add_row(section, "%s\t%s\t%s\t%s\t%s", member_text(item, "name"), member_text(item, "state"),
            count(item, "requests").text, count(item, "failures").text,
            count(item, "rate_limit_remaining").text);
    if (!text_equal(member_text(item, "state"), "up") && json_member(item, "last_error"))
        add_row(section, "  %s: %s", age(section, item, "last_error_time").text,
                member_text(item, "last_error"));
}

static void add_failure(struct section *section, const json_t *item)
{
    add_row(section, "%.*s\t%s\t%s\t%s", SHORTENED(member_text(item, "image")),
            member_text(item, "node"), count(item, "count").text, age(section, item, "time").text);
    add_row(section, "  Cause: %s", member_text(item, "cause"));
    add_row(section, "  Fix: %s", member_text(item, "fix"));
}

static void add_download(struct section *section, const json_t *item)
{
    AUTO(drop_str)
    char *name = xformat("%s@%s", member_text(item, "repository"), member_text(item, "digest"));
    bool has_end = json_is_integer(json_object_get(item, "seconds_left"));

    add_row(section, "%.*s\t%s\t%s/s\t%s\t%s\t%s\t%s", SHORTENED(name),
            progress(item, "arrived").text, size(item, "rate").text,
            has_end ? duration(member_count(item, "seconds_left")).text : "-",
            count(item, "clients").text,
            json_member(item, "source_name") ?: member_text(item, "source"), pace(item));
}

static void add_rollout(struct section *section, const json_t *item)
{
    add_row(section, "%.*s\t%s of %s\t%s\t%s\t%s\t%s\t%s", SHORTENED(member_text(item, "image")),
            count(item, "done").text, count(item, "nodes").text, count(item, "failed").text,
            progress(item, "bytes").text, sources(item).text, pace(item),
            json_member(item, "slowest") ?: "-");
}

static void add_pull(struct section *section, const json_t *item)
{
    add_row(section, "%.*s\t%s\t%s\t%s\t%.1f s\t%s\t%s\t%s", SHORTENED(member_text(item, "image")),
            member_text(item, "node"), member_text(item, "state"),
            age(section, item, "started").text, json_number_value(json_object_get(item, "seconds")),
            progress(item, "bytes").text, sources(item).text, pace(item));
}

static void add_node(struct section *section, const json_t *item)
{
    add_row(section, "%s\t%s\t%s\t%s\t%s", member_text(item, "name"), member_text(item, "runtime"),
            member_text(item, "state"), member_text(item, "reason"),
            age(section, item, "time").text);
    if (json_member(item, "detail"))
        add_row(section, "  %s", member_text(item, "detail"));
}

static void add_member(struct section *section, const json_t *item)
{
    add_row(section, "%s\t%s\t%s\t%s\t%s", member_text(item, "address"), member_text(item, "state"),
            json_member(item, "version") ?: "-", count(item, "downloads").text,
            count(item, "failing_upstreams").text);
    if (json_member(item, "problem"))
        add_row(section, "  %s", member_text(item, "problem"));
}

/* clang-format off */
static const struct list {
    const char *parent, *key, *heading;
    void (*add)(struct section *section, const json_t *item);
    size_t limit;
} lists[] = {
    { NULL, "upstreams", "UPSTREAM\tSTATE\tREQUESTS\tFAILED\tPULLS LEFT", add_upstream, SIZE_MAX },
    { NULL, "failures", "FAILED PULL\tNODE\tTIMES\tLATEST", add_failure, MAX_FAILURES },
    { "peers", "members", "MEMBER\tSTATE\tVERSION\tDOWNLOADS\tFAILING UPSTREAMS", add_member, SIZE_MAX },
    { "nodes", "problems", "NODE\tRUNTIME\tSTATE\tREASON\tREPORTED", add_node, SIZE_MAX },
    { NULL, "downloads", "DOWNLOAD\tARRIVED\tRATE\tLEFT\tCLIENTS\tFROM\tWAITS FOR", add_download, SIZE_MAX },
    { NULL, "rollouts", "ROLLOUT\tNODES DONE\tFAILED\tSENT\tFROM\tPACED BY\tSLOWEST", add_rollout, MAX_ROWS },
    { NULL, "pulls", "PULL\tNODE\tSTATE\tBEGAN\tTOOK\tSENT\tFROM\tPACED BY", add_pull, MAX_ROWS },
};
/* clang-format on */

static void print_list(const json_t *status, const struct list *list)
{
    const json_t *parent = list->parent ? json_object_get(status, list->parent) : status;
    const json_t *items = json_object_get(parent, list->key);
    struct section section = { .now = member_time(status, "now") };
    size_t length = json_array_size(items);

    if (!length)
        return;
    strings_add(&section.rows, list->heading);
    for (size_t i = 0; i < MIN(length, list->limit); i++)
        list->add(&section, json_array_get(items, i));
    if (length > list->limit)
        add_row(&section, "--json lists %zu more.", length - list->limit);
    putchar('\n');
    print_rows(&section.rows);
    strings_drop(&section.rows);
}

static void print_summary(const json_t *status, const char *origin)
{
    const json_t *disk = json_object_get(status, "disk"), *peers = json_object_get(status, "peers");
    const json_t *savings = json_object_get(status, "savings");
    const json_t *totals = json_object_get(status, "download_totals");
    const json_t *nodes = json_object_get(status, "nodes");
    struct section section = { .now = member_time(status, "now") };

    add_row(&section, "Server\t%s, version %s, started %s", origin, member_text(status, "version"),
            age(&section, status, "started").text);
    add_row(&section, "Disk\t%s of %s, of which %s can be evicted", size(disk, "used").text,
            size(disk, "limit").text, size(disk, "evictable").text);
    if (member_count(savings, "served"))
        add_row(&section, "Saved\t%s of the %s served since %.10s, a hit rate of %.0f%%",
                size(savings, "saved").text, size(savings, "served").text,
                member_text(savings, "since"),
                100 * json_number_value(json_object_get(savings, "hit_rate")));
    if (totals) {
        add_row(&section, "Downloads\t%s at %s/s; clients waiting: %s", count(totals, "count").text,
                size(totals, "rate").text, count(totals, "clients").text);
        add_row(&section, "Pulls\t%s in the last hour", count(status, "pull_count").text);
    }
    if (peers)
        add_row(&section, "Members\t%s, with %s down", count(peers, "count").text,
                count(peers, "down").text);
    if (member_count(nodes, "count"))
        add_row(&section, "Node agents\t%s, with %s bypassing the cache and %s silent",
                count(nodes, "count").text, count(nodes, "bypassing").text,
                count(nodes, "silent").text);
    print_rows(&section.rows);
    strings_drop(&section.rows);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    bool as_json = false;
    const struct flag flags[] = {
        { "json", NULL, "print a JSON object", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    struct error err;

    if (options_parse(command, flags, argc, argv) < argc)
        return usage_error(command, "status takes no arguments");
    if (!client_open(&client, &err))
        return usage_error(command, "%s", error_message(&err).text);

    json_auto_t *status = client_call(&client, "/api/v1/status", NULL, &err);
    if (!status)
        return report(EXIT_FAILED, &err);
    if (as_json) {
        print_json_line(status);
        return finish_output(EXIT_DONE);
    }
    print_summary(status, client.origin);
    for (size_t i = 0; i < LENGTH(lists); i++)
        print_list(status, &lists[i]);
    return finish_output(EXIT_DONE);
}

const struct command status_command = {
    .name = "status",
    .summary = "show whether pulls work, and what slows them",
    .arguments = "[--json]",
    .help = "Shows the upstreams' health, the latest failures, the downloads, and the last hour's\n"
            "pulls by node and image, of the images that you may pull. PACED BY is what a pull\n"
            "waited for longest: its source, the queue for a connection to that source, the\n"
            "server's disk, or the client.\n" CLIENT_LOGIN_HELP "\n\n"
            "Example: watch stowage status",
    .run = run,
};
