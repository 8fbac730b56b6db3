#include "registry/images/lists/image_list.h"

#include <ctype.h>
#include <string.h>

#include "common/encoding.h"
#include "common/oci/reference.h"
#include "registry/images/lists/compose.h"
#include "registry/images/lists/workload.h"
#include "registry/images/lists/yaml_json.h"

#define BLANKS " \t\f\v\x1a" /* the last ends a file from DOS */
#define SEPARATORS BLANKS ",;\"'`"
#define DIGITS "0123456789"
#define MAX_NAME_SIZE (1 * KIB)
#define MAX_LINE_WORDS IMAGE_LIST_MAX_NAMES

#define COMPOSE_FIX "give the output of docker compose config instead"
#define DOCKER_FORMAT "docker images --format '{{.Repository}}:{{.Tag}}'"

void image_list_drop(struct image_list *list)
{
    strings_drop(&list->names);
    table_clear(&list->seen, NULL);
}

/* Single names. */

static bool has_tag_or_digest(const char *name)
{
    return strchr(strrchr(name, '/') ?: name, ':');
}

static bool has_host(const char *name)
{
    return strchr(name, '/') && strcspn(name, ".:") < strcspn(name, "/");
}

/* No official image on Docker Hub has such a name. */
static bool looks_like_tag(const char *word)
{
    return !strpbrk(word, "/:") &&
           (text_equal(word, "latest") || isdigit((unsigned char)word[*word == 'v']));
}

static bool add_name(struct image_list *list, const char *name, struct error *err)
{
    struct reference reference;
    struct repo repo;

    if (*text_non_ascii_note(name))
        return fail(err, ERR_INVALID, "\"%.300s\" is not an image's name%s", name,
                    text_non_ascii_note(name));
    if (text_after(name, "sha256:") || text_after(name, "sha512:"))
        return fail(err, ERR_INVALID,
                    "\"%.140s\" is an ID or a digest alone" FIX "write NAME@DIGEST", name);
    if (!image_parse(name, &repo, &reference, err))
        return fail_context(err, "\"%.300s\"", name);
    if (!table_put(&list->seen, name, list))
        strings_add(&list->names, name);
    return list->names.count <= IMAGE_LIST_MAX_NAMES ||
           fail(err, ERR_TOO_LARGE, "there are more than the limit of %d images",
                IMAGE_LIST_MAX_NAMES);
}

/* Plain lists. */

static bool add_word(struct image_list *list, const char *word, struct error *err)
{
    if (list->last_lacks_tag && looks_like_tag(word))
        return fail(err, ERR_INVALID,
                    "\"%.140s\" can be read two ways: as the tag of the name before it, or as "
                    "another image" FIX "write each image as NAME:TAG, as " DOCKER_FORMAT " does",
                    word);
    list->last_lacks_tag = !has_tag_or_digest(word);
    return add_name(list, word, err);
}

/* A word beside others may be a column of a table: a tag, an ID, a platform. */
static bool check_columns(const struct strings *words, struct error *err)
{
    for (size_t i = words->count; words->count > 1 && i-- > 0;)
        if (!has_tag_or_digest(words->items[i]) && !has_host(words->items[i]))
            return fail(err, ERR_INVALID,
                        "\"%.300s\" can be read two ways: as an image, or as a column that "
                        "describes another, such as its tag" FIX
                        "write one NAME:TAG on each line, as " DOCKER_FORMAT " does",
                        words->items[i]);
    return true;
}

static bool split_words(char *text, struct strings *words, struct error *err)
{
    for (const char *word; (word = strsep(&text, SEPARATORS));) {
        if (*word)
            strings_add(words, word);
        if (words->count > MAX_LINE_WORDS)
            return fail(err, ERR_TOO_LARGE, "there are more than the limit of %d names on a line",
                        MAX_LINE_WORDS);
    }
    return true;
}

static bool is_heading(const char *word)
{
    return text_equal(word, "REPOSITORY") || text_equal(word, "IMAGE") ||
           text_equal(word, "NAME") || text_equal(word, "NAMESPACE") || text_equal(word, "REF");
}

static bool add_words(struct image_list *list, char *text, struct error *err)
{
    AUTO(strings_drop) struct strings words = { 0 };

    if (!split_words(text, &words, err))
        return false;
    if (words.count > 1 && is_heading(words.items[0]))
        return fail(err, ERR_INVALID,
                    "this is a table, whose other columns would be taken for images" FIX
                    "give the names alone, as " DOCKER_FORMAT " does, or JSON");
    if (list->for_removal && !check_columns(&words, err))
        return false;

    /* Kubernetes' own recipe for listing a cluster's images ends in `uniq -c`. */
    bool counted = words.count == 2 && !words.items[0][strspn(words.items[0], DIGITS)];
    for (size_t i = counted; i < words.count; i++)
        if (!add_word(list, words.items[i], err))
            return false;
    return true;
}

bool image_list_add_argument(struct image_list *list, const char *text, struct error *err)
{
    AUTO(drop_str) char *copy = xstrdup(text);

    /* An argument that contains a separator is as ambiguous as a line of a file. */
    return strpbrk(text, SEPARATORS) ? add_words(list, copy, err) : add_word(list, text, err);
}

/* Cuts the next line off `*rest`. A carriage return alone ends one too. */
static char *take_line(char **rest)
{
    char *line = *rest, *end = line + strcspn(line, "\r\n");

    *rest = *end ? end + (text_after(end, "\r\n") ? 2 : 1) : NULL;
    *end = '\0';
    return line;
}

/* Returns the part of a line that holds names, without a comment, a bullet, or the key that `grep
 * image:` leaves in front. Markdown fences and column headings hold no names. */
static char *names_in_line(char *line)
{
    static const char *const prefixes[] = { "- ", "* ", "image: ", "Image: ", "\"image\": " };
    static const char *const empty[] = { "---", "...", "image", "images" };

    line[strcspn(line, "#")] = '\0';
    line = text_trim(line);
    for (size_t i = 0; i < LENGTH(empty); i++)
        if (strcasecmp(line, empty[i]) == 0 || text_after(line, "```"))
            return strchr(line, '\0');
    for (size_t i = 0; i < LENGTH(prefixes); i++)
        if (text_after(line, prefixes[i]))
            line = text_trim(line + strlen(prefixes[i]));
    return line;
}

static bool check_comment(const char *line, struct error *err)
{
    const char *mark = strchr(line, '#');

    return !mark || mark == line || strchr(SEPARATORS, mark[-1]) ||
           fail(err, ERR_INVALID,
                "a # within a word can be read two ways" FIX
                "put a space before a comment, and a colon before a tag");
}

static bool add_lines(struct image_list *list, const char *origin, char *text, struct error *err)
{
    for (unsigned number = 1; text; number++) {
        char *line = take_line(&text);

        if ((list->for_removal && !check_comment(line, err)) ||
            !add_words(list, names_in_line(line), err))
            return fail_context(err, "%s:%u", origin, number);
    }
    return true;
}

/* YAML and JSON. */

static bool starts_with_ipv6(const char *line)
{
    const char *end = line + 1 + strspn(line + 1, DIGITS "abcdefABCDEF:.");

    return text_after(end, "]:") || text_after(end, "]/");
}

/* No name starts with a brace or a bracket, unless that opens an IPv6 address, and none has a colon
 * at its end. */
static bool is_structured(const char *text)
{
    AUTO(drop_str) char *copy = xstrdup(text);

    for (char *rest = copy; rest;) {
        const char *line = names_in_line(take_line(&rest));

        if (*line == '{' || (*line == '[' && !starts_with_ipv6(line)) || strstr(line, ": ") ||
            text_ends_with(line, ":"))
            return true;
    }
    return false;
}

struct list_search {
    struct image_list *list;
    const struct image_file *file;
    size_t found;
    struct error *err;
};

static bool add_found(void *arg, const char *image)
{
    struct list_search *search = arg;
    AUTO(drop_str) char *name = must(strndup(image, MAX_NAME_SIZE));

    search->found++;
    if (!*name)
        return fail(search->err, ERR_INVALID, "an image is empty" FIX "a value may be missing");
    if (strpbrk(name, "${"))
        return fail(search->err, ERR_INVALID,
                    "\"%.300s\" has a placeholder" FIX
                    "render the file first, as helm template or envsubst does",
                    name);
    return add_name(search->list, text_trim(name), search->err);
}

static bool add_service(struct list_search *search, const char *image)
{
    AUTO(buf_drop) struct buf name = { 0 };
    struct error *err = search->err;
    struct error why;

    if (!strchr(image, '$'))
        return add_found(search, image);
    if (search->list->for_removal || !search->file->lookup)
        error_set(&why, ERR_INVALID, "its variables may be set elsewhere, as in a .env file");
    else if (compose_expand(image, search->file->lookup, &name, &why))
        return add_found(search, name.data);
    return fail(err, ERR_INVALID, "\"%.300s\": %s" FIX COMPOSE_FIX, image,
                error_message(&why).text);
}

/* A service that is only built has no image to fetch. */
static bool search_service(struct list_search *search, const json_t *service)
{
    const json_t *extends = json_object_get(service, "extends");

    if (json_member(service, "image"))
        return add_service(search, json_member(service, "image"));
    if (json_object_get(service, "build") || json_object_get(service, "provider") ||
        (extends && !json_object_get(extends, "file")))
        return true;
    return fail(search->err, ERR_INVALID,
                "it has no image here" FIX "if another file names it, " COMPOSE_FIX);
}

static bool search_compose(struct list_search *search, json_t *document)
{
    const char *name;
    json_t *service;

    if (json_object_get(document, "include"))
        return fail(search->err, ERR_INVALID, "it includes other files" FIX COMPOSE_FIX);
    json_object_foreach (json_object_get(document, "services"), name, service) {
        if (!search_service(search, service))
            return fail_context(search->err, "service %.100s", name);
    }
    return true;
}

static bool search_document(struct list_search *search, json_t *document)
{
    json_t *services = json_object_get(document, "services");
    json_t *listed = json_object_get(document, "images") ?: json_object_get(document, "Images");

    if (json_is_string(document)) {
        AUTO(drop_str) char *words = xstrdup(json_string_value(document));

        search->found++;
        return add_words(search->list, words, search->err);
    }
    for (size_t i = 0; i < json_array_size(document); i++)
        if (!search_document(search, json_array_get(document, i)))
            return false;
    if (!json_is_object(document))
        return true;

    if (json_object_get(document, "kind"))
        return workload_images(document, add_found, search);
    if (json_is_object(services))
        return search_compose(search, document);
    /* What `stowage ls --json` prints, and a list under a heading. */
    if (json_member(document, "image"))
        return add_found(search, json_member(document, "image"));
    return listed ? search_document(search, listed) : workload_images(document, add_found, search);
}

/* Parses a stream of JSON values, as jq and kubectl print it, or returns NULL. libyaml rejects such
 * streams, and some characters that JSON allows. Custom resource definitions nest deeply, so only
 * jansson's own depth limit applies; the main thread's stack is large enough for that. */
static json_t *parse_json(const char *text, json_error_t *why)
{
    json_auto_t *documents = json_array();
    const char *end = strchr(text, '\0');

    for (const char *at = text; *(at += strspn(at, " \t\r\n")); at += why->position) {
        json_t *document = json_loadb(at, (size_t)(end - at),
                                      JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL, why);

        if (!document) {
            for (; text < at; text++)
                why->line += *text == '\n';
            return NULL;
        }
        json_array_append_new(documents, document);
    }
    return TAKE(documents);
}

static json_t *parse_documents(const char *origin, const char *text, struct error *err)
{
    json_error_t why;
    json_t *documents = parse_json(text, &why) ?: yaml_json_parse(origin, text, err);
    const char *start = text + strspn(text, " \t\r\n");

    if (!documents && strspn(start, "[{/") && !text_after(start, "{{"))
        error_set(err, ERR_INVALID,
                  "%s:%d: not valid JSON (%s)" FIX "look for a comment, or a part that is missing",
                  origin, why.line, why.text);
    return documents;
}

static bool add_documents(struct image_list *list, const struct image_file *file, const char *text,
                          struct error *err)
{
    json_auto_t *documents = parse_documents(file->origin, text, err);
    struct list_search search = { list, file, .err = err };

    if (!documents)
        return false;
    if (!search_document(&search, documents))
        return fail_context(err, "%s", file->origin);
    return search.found ||
           fail(err, ERR_INVALID,
                "%s reads as YAML or JSON, and no container or service in it has an image" FIX
                "for a chart, give the output of helm template, and in a plain list put no space "
                "after a colon",
                file->origin);
}

/* Removes what web pages and concatenated files leave in a text: no-break spaces, zero-width spaces
 * and byte order marks. None of them can be part of a name. */
static void replace_lookalikes(char *text)
{
    static const char *const pairs[][2] = {
        { "\u00a0", " " },
        { "\u200b", "" },
        { "\ufeff", "" },
    };
    char *out = text;

    while (*text) {
        size_t i = (unsigned char)*text > 0x7f ? 0 : LENGTH(pairs);

        while (i < LENGTH(pairs) && !text_after(text, pairs[i][0]))
            i++;
        if (i == LENGTH(pairs)) {
            *out++ = *text++;
            continue;
        }
        text += strlen(pairs[i][0]);
        out = mempcpy(out, pairs[i][1], strlen(pairs[i][1]));
    }
    *out = '\0';
}

bool image_list_add_file(struct image_list *list, const struct image_file *file, struct error *err)
{
    AUTO(drop_str) char *text = text_decode(file->bytes, file->length);

    if (!text)
        return fail(err, ERR_INVALID, "%s is not plain text" FIX "save it as UTF-8", file->origin);
    replace_lookalikes(text);
    list->last_lacks_tag = false;
    return is_structured(text) ? add_documents(list, file, text, err)
                               : add_lines(list, file->origin, text, err);
}
