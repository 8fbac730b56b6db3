#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "registry/archive/layout_writer.h"
#include "registry/cli/batch.h"
#include "registry/cli/output.h"
#include "registry/cli/progress.h"
#include "registry/cli/transfer/export_plan.h"

static struct latch interrupted;

static void on_signal(UNUSED int number)
{
    interrupted.raised = true;
}

/* The first signal lets the command remove its unfinished output. A second one ends it at once. */
static void stop_on_signals(struct client *client)
{
    struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESETHAND };

    client->stop = &interrupted;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

struct file_copy {
    struct layout_writer *writer;
    const struct planned_file *file;
    struct byte_source source;
    struct progress_line progress;
    uint64_t done, total;
};

static ssize_t read_counted(void *arg, void *bytes, size_t size, struct error *err)
{
    struct file_copy *copy = arg;
    ssize_t count = copy->source.read(copy->source.arg, bytes, size, err);

    copy->done += (uint64_t)MAX(count, 0);
    progress_show_bytes(&copy->progress, "exporting", copy->done, copy->total);
    return count;
}

static bool write_file(struct byte_source source, void *arg, struct error *err)
{
    struct file_copy *copy = arg;

    copy->source = source;
    return layout_writer_add_blob(copy->writer, &copy->file->digest,
                                  (struct byte_source){ read_counted, copy, copy->file->size },
                                  err);
}

static bool copy_file(struct file_copy *copy, struct error *err)
{
    const struct planned_file *file = copy->file;
    struct remote remote = *file->remote;
    AUTO(buf_drop) struct buf body = { 0 };

    if (!file->is_manifest)
        return remote_get_blob(&remote, &file->digest, write_file, copy, err);
    return remote_get_manifest(&remote, &(struct reference){ .digest = file->digest }, &body,
                               err) &&
           write_file(source_from_memory(&(struct memory_reader){ body.data, body.length }), copy,
                      err);
}

static bool write_files(const struct export_plan *plan, struct layout_writer *writer,
                        struct error *err)
{
    const struct planned_file *files = (const void *)plan->files.data;
    struct file_copy copy = { writer, .total = plan->size };
    bool ok = true;

    for (size_t i = 0; ok && i < plan->files.length / sizeof *files; i++) {
        copy.file = &files[i];
        ok = copy_file(&copy, err) ||
             fail_context(err, "%s@%s", repo_text(&files[i].remote->repo).text,
                          digest_text(&files[i].digest).text);
    }
    progress_clear(&copy.progress);
    return ok;
}

static bool export_images(struct export_plan *plan, const struct strings *images,
                          const char *output, struct error *err)
{
    AUTO(layout_writer_drop) struct layout_writer *writer = layout_writer_open(output, err);

    if (!writer)
        return false;
    for (size_t i = 0; i < images->count; i++)
        if (!export_plan_add(plan, images->items[i], err))
            return fail_context(err, "%s", images->items[i]);

    AUTO(drop_str) char *index = export_plan_index(plan);
    AUTO(drop_str)
    char *docker_manifest =
        json_array_size(plan->docker_images) ? must(json_dumps(plan->docker_images, 0)) : NULL;

    return write_files(plan, writer, err) &&
           layout_writer_finish(writer, index, docker_manifest, err);
}

static void print_results(const json_t *results, FILE *out, bool as_json)
{
    for (size_t i = 0; i < json_array_size(results); i++) {
        const json_t *result = json_array_get(results, i);

        if (json_member(result, "attachments_error"))
            fprintf(stderr, "stowage: warning: %s may lack signatures or other attachments: %s\n",
                    member_text(result, "image"), member_text(result, "attachments_error"));
        if (as_json)
            print_json_line(result);
        else
            print_image_line(out, "exported", result);
    }
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(client_drop) struct client client = { 0 };
    AUTO(strings_drop) struct strings lists = { 0 };
    AUTO(strings_drop) struct strings platform_flags = { 0 };
    AUTO(image_list_drop) struct image_list images = { 0 };
    json_auto_t *platforms = json_array();
    AUTO(export_plan_drop) struct export_plan plan = { &client, platforms };
    const char *output = NULL;
    bool as_json = false;
    const struct flag flags[] = {
        { "output", "PATH", "a new folder, a name that ends in .tar, or - for a pipe", &output },
        { "platform", "LIST", "such as linux/amd64,linux/arm64, or all", .list = &platform_flags },
        { "no-attachments", NULL, "leave out signatures, SBOMs and other referrers",
          .given = &plan.skips_attachments },
        BATCH_FILE_FLAG(&lists),
        { "json", NULL, "print one JSON object per image, each on a line", .given = &as_json },
        CLIENT_FLAGS(&client),
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    bool to_pipe = text_equal(output, "-");
    struct error err;

    if (!output || !*output)
        return usage_error(command, "say where to write with --output, such as images.tar");
    if (to_pipe && (as_json || isatty(STDOUT_FILENO)))
        return usage_error(command, "--output - needs a pipe or a file, and excludes --json");
    if (!batch_platforms(&platform_flags, platforms, &err) ||
        !batch_images(argv + first, &lists, &images, &err) || !client_open(&client, &err))
        return usage_error(command, "%s", make_printable(error_message(&err).text));
    client.timeout = REMOTE_TIMEOUT;
    stop_on_signals(&client);
    if (!export_images(&plan, &images.names, output, &err)) {
        if (interrupted.raised)
            error_set(&err, ERR_BUSY, "the export was interrupted");
        make_printable(err.cause);
        return report(EXIT_FAILED, &err);
    }
    print_results(plan.results, to_pipe ? stderr : stdout, as_json);
    return finish_output(EXIT_DONE);
}

const struct command export_command = {
    .name = "export",
    .summary = "write images to a tar file or a folder, to carry them elsewhere",
    .arguments = "[--platform LIST] [--file FILE] IMAGE... --output PATH",
    .help = "Writes an OCI layout that stowage import, ctr import, skopeo and docker load read.\n"
            "Digests stay the same, and attachments are included. The server fetches what it\n"
            "lacks. Without --platform, a pushed or imported image keeps all its platforms, and\n"
            "an upstream's gets this machine's.\n" BATCH_NAMES_HELP "\n\n"
            "Example: stowage export nvcr.io/nvidia/cuda:12.6.3-base-ubuntu24.04 --output cuda.tar",
    .run = run,
};
