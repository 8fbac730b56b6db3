#include "registry/node/trust.h"

#include <ctype.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/client/resolver.h"

#define SHA256_SIZE 32
#define TRY_TIMEOUT (5 * SECOND)

static struct fingerprint fingerprint_of(const uint8_t *bytes)
{
    struct fingerprint out;

    for (size_t i = 0; i < SHA256_SIZE; i++)
        snprintf(out.text + 3 * i, sizeof out.text - 3 * i, "%02X:", bytes[i]);
    return out;
}

bool fingerprint_parse(const char *text, struct fingerprint *out, struct error *err)
{
    AUTO(buf_drop) struct buf hex = { 0 };
    const char *label = strchr(text, '='), *prefixed = text_after_nocase(text, "sha256:");
    uint8_t bytes[SHA256_SIZE];

    for (const char *at = label ? label + 1 : prefixed ? prefixed : text; *at; at++)
        if (*at != ':')
            buf_printf(&hex, "%c", tolower((unsigned char)*at));
    if (hex.length != 2 * sizeof bytes || !hex_decode(bytes, hex.data, sizeof bytes))
        return fail(err, ERR_INVALID, "a SHA-256 fingerprint has 64 hex digits");
    *out = fingerprint_of(bytes);
    return true;
}

bool trust_read(const char *pem, struct buf *out, struct fingerprint *first, unsigned *count,
                struct error *err)
{
    BIO *in = must(BIO_new_mem_buf(pem, -1)), *clean = must(BIO_new(BIO_s_mem()));
    uint8_t bytes[EVP_MAX_MD_SIZE] = { 0 };
    char *written = NULL;

    *count = 0;
    for (X509 *certificate; (certificate = PEM_read_bio_X509(in, NULL, NULL, (void *)""));) {
        if ((*count)++ == 0)
            X509_digest(certificate, EVP_sha256(), bytes, NULL);
        PEM_write_bio_X509(clean, certificate);
        X509_free(certificate);
    }
    ERR_clear_error();

    long length = BIO_get_mem_data(clean, &written);
    if (length > 0)
        buf_add(out, written, (size_t)length);
    BIO_free(in);
    BIO_free(clean);
    *first = fingerprint_of(bytes);
    return *count || fail(err, ERR_INVALID, "it holds no PEM certificate");
}

char *trust_as_file(const char *pem, int *fd, struct error *err)
{
    *fd = memfd_create("ca", MFD_CLOEXEC);
    if (*fd >= 0 && file_write_at(*fd, pem, strlen(pem), 0))
        return xformat("/proc/self/fd/%d", *fd);
    error_set_errno(err, "holding the CA in memory");
    return NULL;
}

bool trust_try(struct tls_check check, enum http_fault *fault, struct error *err)
{
    AUTO(drop_fd) int fd = -1;
    AUTO(drop_str) char *ca_file = check.ca ? trust_as_file(check.ca, &fd, err) : NULL;
    AUTO(http_pool_drop) struct http_pool *pool = http_pool_new();
    AUTO(strings_drop) struct strings addresses = { 0 };
    AUTO(url_drop) struct url url = { 0 };
    uint16_t port = check.through ? check.through->port : check.origin->port;
    AUTO(drop_str)
    char *text = xformat("%s://%s/healthz", check.origin->secure ? "https" : "http",
                         url_endpoint(check.origin->host, port).text);
    struct http_request request = {
        .url = &url,
        .route = { .addresses = &addresses, .ca_file = ca_file, .skip_verify = check.skip_verify },
        .deadline = { .at = clock_ms() + (check.timeout ?: TRY_TIMEOUT) },
    };

    *fault = HTTP_FAULT_OTHER;
    if ((check.ca && !ca_file) || !url_parse(NULL, text, &url, err) ||
        (check.through &&
         !resolver_find(check.through->host, 0, request.deadline, &addresses, err)))
        return false;

    AUTO(http_close) struct http_stream *reply = http_open(pool, &request, fault, err);
    return reply && (http_status(reply) == 200 ||
                     fail(err, ERR_UPSTREAM, "%s answered /healthz with %d, unlike Stowage",
                          url.authority, http_status(reply)));
}
