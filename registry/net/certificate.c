#include "registry/net/certificate.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <string.h>

#include "common/file.h"
#include "registry/net/names.h"

#define PEM_MAX_SIZE MIB

const char *openssl_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());

    ERR_clear_error();
    return reason ?: "unknown error";
}

static void drop_bio(BIO **bio)
{
    BIO_free(*bio);
}

static void drop_wiped(struct buf *buf)
{
    if (buf->data)
        explicit_bzero(buf->data, buf->length);
    buf_drop(buf);
}

/* The file's text, in memory that is wiped when freed. */
static BIO *read_pem(const char *path, struct error *err)
{
    AUTO(drop_wiped) struct buf text = { 0 };

    if (!file_read_text(path, PEM_MAX_SIZE, &text, err))
        return NULL;

    BIO *bio = must(BIO_new(BIO_s_secmem()));
    BIO_write(bio, text.data, (int)text.length);
    BIO_set_mem_eof_return(bio, 0);
    return bio;
}

/* Without this OpenSSL would prompt on the terminal. */
static int no_passphrase(UNUSED char *out, UNUSED int size, UNUSED int writing, UNUSED void *arg)
{
    return -1;
}

bool certificate_load_chain(const char *path, struct certificate *out, struct error *err)
{
    AUTO(drop_bio) BIO *pem = read_pem(path, err);

    if (!pem)
        return false;

    out->issuers = must(sk_X509_new_null());
    for (X509 *next; (next = PEM_read_bio_X509(pem, NULL, no_passphrase, NULL));)
        sk_X509_push(out->issuers, next);
    out->x509 = sk_X509_shift(out->issuers);

    bool is_whole = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
    const char *reason = openssl_reason();
    if (!is_whole)
        return fail(err, ERR_INVALID, "%s is damaged or cut short (%s)", path, reason);
    if (!out->x509)
        return fail(err, ERR_INVALID, "%s holds no certificate in PEM format", path);
    return true;
}

static bool load_key(const char *path, struct certificate *out, struct error *err)
{
    AUTO(drop_bio) BIO *pem = read_pem(path, err);

    if (!pem)
        return false;
    out->key = PEM_read_bio_PrivateKey(pem, NULL, no_passphrase, NULL);
    ERR_clear_error();
    return out->key || fail(err, ERR_INVALID,
                            "%s holds no private key in PEM format without a passphrase", path);
}

bool certificate_load(const char *cert_path, const char *key_path, struct certificate *out,
                      struct error *err)
{
    if (!certificate_load_chain(cert_path, out, err) || !load_key(key_path, out, err))
        return false;

    bool matches = X509_check_private_key(out->x509, out->key) == 1;
    ERR_clear_error();
    return matches || fail(err, ERR_INVALID, "%s is not the key of the first certificate in %s",
                           key_path, cert_path);
}

void certificate_pem(const struct certificate *certificate, struct buf *out)
{
    AUTO(drop_bio) BIO *pem = must(BIO_new(BIO_s_mem()));
    char *text = NULL;

    PEM_write_bio_X509(pem, certificate->x509);
    for (int i = 0; i < sk_X509_num(certificate->issuers); i++)
        PEM_write_bio_X509(pem, sk_X509_value(certificate->issuers, i));

    long length = BIO_get_mem_data(pem, &text);
    buf_add(out, text, (size_t)length);
}

bool certificate_save_key(const struct certificate *certificate, const char *path,
                          struct error *err)
{
    AUTO(drop_bio) BIO *pem = must(BIO_new(BIO_s_secmem()));
    char *text = NULL;

    if (!PEM_write_bio_PrivateKey(pem, certificate->key, NULL, NULL, 0, NULL, NULL))
        return fail(err, ERR_IO, "encoding %s: %s", path, openssl_reason());

    long length = BIO_get_mem_data(pem, &text);
    return file_replace(path, text, (size_t)length, 0600, err);
}

static void add_alternative(struct strings *names, const GENERAL_NAME *name)
{
    char address[INET6_ADDRSTRLEN];
    int type = 0;
    const ASN1_STRING *value = GENERAL_NAME_get0_value(name, &type);

    if (type != GEN_DNS && type != GEN_IPADD)
        return;

    const unsigned char *bytes = ASN1_STRING_get0_data(value);
    int length = ASN1_STRING_length(value);
    if (type == GEN_DNS) {
        AUTO(drop_str) char *text = xformat("%.*s", length, (const char *)bytes);

        names_add(names, text);
    } else if (length == sizeof(struct in_addr) || length == sizeof(struct in6_addr)) {
        int family = length == sizeof(struct in_addr) ? AF_INET : AF_INET6;

        names_add(names, inet_ntop(family, bytes, address, sizeof address));
    }
}

void certificate_names(const struct certificate *certificate, struct strings *names)
{
    GENERAL_NAMES *list = X509_get_ext_d2i(certificate->x509, NID_subject_alt_name, NULL, NULL);

    for (int i = 0; i < sk_GENERAL_NAME_num(list); i++)
        add_alternative(names, sk_GENERAL_NAME_value(list, i));
    GENERAL_NAMES_free(list);
}

int64_t certificate_expiry(const struct certificate *certificate)
{
    struct tm parts;

    return ASN1_TIME_to_tm(X509_get0_notAfter(certificate->x509), &parts) ? timegm(&parts) : 0;
}

void certificate_drop(struct certificate *certificate)
{
    X509_free(certificate->x509);
    sk_X509_pop_free(certificate->issuers, X509_free);
    EVP_PKEY_free(certificate->key);
    *certificate = (struct certificate){ 0 };
}
