/* What a browser gets: the status page, whose files are in page/, and errors as pages. The files
 * hold no data, so they need no login. */
#include <string.h>

#include "registry/api/page_files.h"
#include "registry/api/request.h"

#define TYPE_HTML "text/html; charset=utf-8"

#define PAGE_POLICY                                                                     \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "         \
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; " \
    "require-trusted-types-for 'script'"

static const char *type_of(const char *path)
{
    return text_ends_with(path, ".js")    ? "text/javascript; charset=utf-8"
           : text_ends_with(path, ".css") ? "text/css; charset=utf-8"
           : text_ends_with(path, ".svg") ? "image/svg+xml"
                                          : TYPE_HTML;
}

bool serve_page(struct request *request, struct error *err)
{
    static const struct {
        const char *path, *text;
    } files[] = { PAGE_FILES };

    for (size_t i = 0; i < LENGTH(files); i++) {
        struct buf body = { 0 };

        if (!text_equal(text_ends_with(files[i].path, ".html") ? "/" : files[i].path, request->url))
            continue;
        reply_header(request, "Content-Security-Policy", PAGE_POLICY);
        reply_header(request, "Cache-Control", "no-cache");
        buf_add_str(&body, files[i].text);
        return reply_buf(request, MHD_HTTP_OK, type_of(files[i].path), &body);
    }
    return fail(err, ERR_NOT_FOUND, "the status page has no such file");
}

/* Browsers start their Accept in this way when they navigate. text/html alone would not tell, since
 * Java's HTTP client asks for that by default. */
static bool is_navigation(const struct request *request)
{
    const char *accept = request_header(request, "Accept");

    return request->method == GET && accept &&
           text_after(accept, "text/html,application/xhtml+xml");
}

/* Appends `markup` with each $ replaced by the next of `texts`, escaped. */
static void add_markup(struct buf *out, const char *markup, const char *const *texts)
{
    for (; *markup; markup++) {
        if (*markup != '$') {
            buf_add(out, markup, 1);
            continue;
        }
        for (const char *at = *texts++; *at; at++)
            if (strchr("<>&\"'", *at))
                buf_printf(out, "&#%d;", *at);
            else
                buf_add(out, at, 1);
    }
}

bool page_reply_error(struct request *request)
{
    static const char markup[] =
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "<title>$ - Stowage</title>\n"
        "<link rel=\"icon\" href=\"$status.svg\">\n<link rel=\"stylesheet\" href=\"$status.css\">\n"
        "<main class=\"card dialog\">\n<h1>$</h1>\n<p class=\"sentence\">$</p>\n"
        "<p class=\"sentence note\">$</p>\n<p><a href=\"$\">Open the status "
        "page</a></p>\n</main>\n";

    if (!is_navigation(request))
        return false;

    /* The page names its files by relative URLs, so its own must end in a slash. */
    if (request->status == MHD_HTTP_NOT_FOUND && !request->has_prefix &&
        text_equal(request->url, request->config->path_prefix)) {
        request->error.kind = 0;
        reply_header(request, "Location", "%s/", request->url);
        return reply_empty(request, MHD_HTTP_FOUND);
    }

    const char *title = MHD_get_reason_phrase_for(request->status);
    struct outer_address outer = request_outer_address(request);
    bool needs_tls = request->config->tls.required && !outer.is_tls && *outer.host;
    AUTO(drop_str) char *root = url_for_reply(request, "/");
    AUTO(drop_str)
    char *link = needs_tls && *root == '/' ? xformat("https://%s%s", outer.host, root) : NULL;
    struct buf body = { 0 };

    add_markup(&body, markup,
               (const char *[]){ title, root, root, title, request->error.cause, request->error.fix,
                                 link ?: root });
    reply_header(request, "Content-Security-Policy", PAGE_POLICY);
    reply_header(request, "Cache-Control", "no-store");
    return reply_buf(request, request->status, TYPE_HTML, &body);
}
