#include "registry/config/config.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "common/file.h"
#include "registry/config/overrides.h"
#include "registry/config/paths.h"
#include "registry/config/reader.h"
#include "registry/config/suggest.h"

static void wipe(struct buf *buf)
{
    if (buf->data)
        explicit_bzero(buf->data, buf->length);
    buf_drop(buf);
}

static bool parse_file(struct tree *tree, const char *path, bool *is_blank, struct error *err)
{
    AUTO(wipe) struct buf bytes = { 0 };

    if (!file_read(path, TREE_MAX_SIZE, &bytes, err))
        return fail_context(err, "config file");
    *is_blank = strspn(bytes.data, " \t\r\n") == bytes.length;
    return tree_parse(tree, path, bytes.data, bytes.length, err) &&
           suggest_check_product(tree->root, err);
}

static bool load(struct config *config, const struct config_source *source, struct error *err)
{
    AUTO(tree_drop) struct tree tree = { 0 };
    AUTO(drop_str) char *folder = NULL;
    struct config_reader reader = { &tree, config, .err = err };
    const char *variable = getenv("STOWAGE_CONFIG");
    const char *path = source->path ? source->path : variable && *variable ? variable : NULL;

    if (path) {
        bool is_blank; /* the file is empty, as after a failed export */

        /* Avoid realpath, because Kubernetes swaps the target of a mounted file at each update. */
        config->path = path_absolute(NULL, path, err);
        if (!config->path || !parse_file(&tree, path, &is_blank, err))
            return false;
        if (is_blank)
            reader_warn(&reader, &(struct node){ .origin = path },
                        "the file is empty, so the defaults apply; write {} if that is meant");
        folder = xstrdup(config->path);
        reader.folder = dirname(folder);
    } else {
        tree.root = node_new(&tree, "the defaults", NULL);
    }
    return overrides_apply(&reader, source) && reader_run(&reader);
}

struct config *config_load(const struct config_source *source, struct error *err)
{
    AUTO(config_drop) struct config *config = config_ref(xalloc(sizeof *config));

    return load(config, source, err) ? TAKE(config) : NULL;
}

struct config *config_ref(struct config *config)
{
    config->references++;
    return config;
}

void config_drop(struct config **config)
{
    struct config *dropped = TAKE(*config);

    if (!dropped || --dropped->references > 0)
        return;
    schema_release(&schema_root, dropped);
    strings_drop(&dropped->warnings);
    drop_str(&dropped->path);
    drop_mem(&dropped);
}

bool config_has_logins(const struct config *config)
{
    return config->auth.htpasswd || config->auth.issuer_count || config->tls.client_cas.count;
}

bool config_has_certificate_logins(const struct config *config)
{
    return config->tls.client_cas.count && config->tls.client_auth != CLIENT_AUTH_WITH_PASSWORD;
}

/* cosign, and clients without the referrers API, rewrite such a tag to add a signature. */
static bool is_attachment_tag(const char *tag)
{
    const char *hex = text_after(tag, "sha256-");

    return hex && strspn(hex, "0123456789abcdef") == 64;
}

bool config_tag_is_immutable(const struct config *config, const struct repo *repo, const char *tag)
{
    for (size_t i = 0; repo_is_local(repo) && i < config->immutable_count; i++)
        if (text_matches_any(&config->immutable_tags[i].repositories, repo_text(repo).text) &&
            (!tag || text_matches_any(&config->immutable_tags[i].tags, tag)))
            return !tag || !is_attachment_tag(tag);
    return false;
}

const struct config_upstream *config_find_upstream(const struct config *config, const char *host)
{
    const struct config_upstream *best = NULL;

    for (size_t i = 0; i < config->upstream_count; i++) {
        const struct config_upstream *entry = &config->upstreams[i];

        if (!entry->is_pattern && text_equal(entry->name, host))
            return entry;
        if (entry->is_pattern && text_matches(entry->name, host) &&
            (!best || strlen(entry->name) > strlen(best->name)))
            best = entry;
    }
    return best;
}
