/* Imports the storage folder of a registry:2. The server is asked what it has already, so no record
 * of progress is kept, and a second run adds only what is missing or new. */
#include <inttypes.h>
#include <stdio.h>

#include "common/encoding.h"
#include "registry/archive/distribution.h"
#include "registry/cli/output.h"
#include "registry/cli/progress.h"
#include "registry/cli/transfer/image_upload.h"
#include "registry/cli/transfer/import.h"

struct folder_import {
    struct remote remote; /* of the current repository */
    struct image_upload upload;
    struct progress_line progress;
    struct progress_state state;
    uint64_t failures;
};

struct repository_result {
    uint64_t manifests, tags;
    struct strings warnings, errors;
};

static void repository_result_drop(struct repository_result *result)
{
    strings_drop(&result->warnings);
    strings_drop(&result->errors);
}

static bool get_file(void *arg, const struct digest *digest, source_consumer *consume,
                     void *consumer_arg, struct error *err)
{
    const struct folder_import *import = arg;
    uint64_t size;
    AUTO(drop_fd) int fd = distribution_open_blob(import->upload.folder, digest, &size, err);

    return fd >= 0 && consume(source_from_file(&fd, size), consumer_arg, err);
}

static bool has_part(void *arg, const struct descriptor *part)
{
    const struct folder_import *import = arg;
    const char *folder = import->upload.folder;

    return part->is_manifest
               ? distribution_has_manifest(folder, import->remote.repo.name, &part->digest)
               : distribution_has_blob(folder, &part->digest);
}

static void add_note(struct strings *notes, const char *name, const struct reference *reference,
                     const char *text)
{
    const char *tag = reference ? reference->tag : "";
    AUTO(drop_str)
    char *note = !reference ? xformat("%s: %s", name, text)
                 : *tag     ? xformat("%s:%s: %s", name, tag, text)
                        : xformat("%s@%s: %s", name, digest_text(&reference->digest).text, text);

    strings_add(notes, make_printable(note));
}

static bool add_reference(struct folder_import *import, const struct reference *reference,
                          struct repository_result *result, struct error *err)
{
    const char *folder = import->upload.folder, *name = import->remote.repo.name;
    uint64_t lacked = import->upload.lacking;
    struct reference asked = *reference;
    struct digest current;

    if (*asked.tag)
        asked.digest = (struct digest){ 0 };
    if (remote_resolve(&import->remote, &asked, &current, err)) {
        if (digest_equal(&current, &reference->digest))
            return true;
        /* The tag follows the old registry, unless it has since been pushed to this server. */
        if (!distribution_tag_had(folder, name, reference->tag, &current)) {
            add_note(&result->warnings, name, reference,
                     "another image was pushed here under this tag, and keeps it");
            return true;
        }
    } else if (err->kind != ERR_NOT_FOUND) {
        return false;
    }
    if (*reference->tag && !distribution_has_manifest(folder, name, &reference->digest))
        return fail(err, ERR_INCOMPLETE, "the folder lacks its manifest %s",
                    digest_text(&reference->digest).text);
    if (!image_upload_run(&import->upload, &import->remote, reference, err))
        return false;
    if (import->upload.lacking > lacked && *reference->tag)
        add_note(&result->warnings, name, reference, "the folder lacks some of its platforms");
    return true;
}

/* False only if there is no use in going on. */
static bool add_repository(struct folder_import *import, const char *name,
                           struct repository_result *result, struct error *err)
{
    AUTO(distribution_links_drop) struct distribution_links links = { 0 };
    struct client *client = import->remote.client;

    if (!repo_make("", name, &import->remote.repo, err) ||
        !distribution_list(import->upload.folder, name, &links, &result->errors, err)) {
        add_note(&result->errors, name, NULL, error_message(err).text);
        return true;
    }
    for (size_t i = 0; i < links.count; i++) {
        const struct reference *reference = &links.items[i].reference;

        import->state.moved = import->upload.copied + import->upload.linked;
        progress_show_sometimes(&import->progress, &import->state);
        if (add_reference(import, reference, result, err))
            ++*(*reference->tag ? &result->tags : &result->manifests);
        else if (client_is_unusable(client, err) || client->status >= 500)
            return false;
        else
            add_note(&result->errors, name, reference, error_message(err).text);
    }
    return true;
}

static void print_result(const char *name, const struct repository_result *result, bool as_json)
{
    for (size_t i = 0; i < result->warnings.count; i++)
        fprintf(stderr, "stowage: warning: %s\n", result->warnings.items[i]);
    for (size_t i = 0; i < result->errors.count; i++)
        fprintf(stderr, "stowage: %s\n", make_printable(result->errors.items[i]));

    /* clang-format off */
    json_auto_t *line = json_pack("{so sI sI so so}",
        "repository", json_text(name),
        "manifests", (json_int_t)result->manifests,
        "tags", (json_int_t)result->tags,
        "warnings", json_strings(&result->warnings),
        "errors", json_strings(&result->errors));
    /* clang-format on */
    if (as_json)
        print_json_line(line);
    else if (result->manifests > 0)
        printf("imported %s (%" PRIu64 " tag%s, %" PRIu64 " manifest%s)\n", name, result->tags,
               result->tags == 1 ? "" : "s", result->manifests, result->manifests == 1 ? "" : "s");
    fflush(stdout);
}

int import_folder(struct client *client, const char *folder, bool as_json)
{
    struct folder_import import = { { client }, { has_part, get_file, &import, folder } };
    AUTO(strings_drop) struct strings names = { 0 };
    struct error err;

    if (!remote_check_changes(client, &err) || !distribution_repositories(folder, &names, &err))
        return report(EXIT_FAILED, &err);
    if (names.count == 0) {
        error_set(&err, ERR_NOT_FOUND, "%s holds no repository", folder);
        return report(EXIT_FAILED, &err);
    }
    for (size_t i = 0; i < names.count; i++) {
        AUTO(repository_result_drop) struct repository_result result = { 0 };

        import.state = (struct progress_state){ "importing", i, names.count };

        bool may_go_on = add_repository(&import, names.items[i], &result, &err);
        progress_clear(&import.progress);
        if (!may_go_on) {
            error_wrap(&err, err.kind, "%s: %s" FIX "then run this again to go on", names.items[i],
                       err.cause);
            return report(EXIT_FAILED, &err);
        }
        print_result(names.items[i], &result, as_json);
        import.failures += result.errors.count;
    }
    if (!as_json)
        printf("%s copied, %s linked or stored already\n", human_size(import.upload.copied).text,
               human_size(import.upload.linked).text);
    if (import.failures)
        fprintf(stderr, "stowage: all was imported but for the %" PRIu64 " named above\n",
                import.failures);
    return import.failures ? EXIT_FAILED : EXIT_DONE;
}
