#include "registry/net/client_certificate.h"

#include <openssl/x509v3.h>
#include <string.h>

#include "common/clock.h"
#include "registry/net/certificate.h"

#define MAX_NAME_LENGTH 512

static bool trust(SSL_CTX *context, X509_STORE *store, X509 *ca, struct error *err)
{
    return (X509_STORE_add_cert(store, ca) && SSL_CTX_add_client_CA(context, ca)) ||
           fail(err, ERR_INVALID, "TLS cannot use a certificate: %s", openssl_reason());
}

static bool trust_file(SSL_CTX *context, X509_STORE *store, const char *path, struct error *err)
{
    AUTO(certificate_drop) struct certificate cas = { 0 };

    if (!certificate_load_chain(path, &cas, err) || !trust(context, store, cas.x509, err))
        return false;
    for (int i = 0; i < sk_X509_num(cas.issuers); i++)
        if (!trust(context, store, sk_X509_value(cas.issuers, i), err))
            return false;
    return true;
}

bool client_certificates_request(SSL_CTX *context, const struct strings *ca_paths,
                                 struct error *err)
{
    X509_STORE *store = must(X509_STORE_new());

    SSL_CTX_set0_verify_cert_store(context, store);
    /* As in Go, a CA in the files need not be a root. */
    X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    /* A resumed session would keep its certificate without checking the chain again. */
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
    SSL_CTX_set_num_tickets(context, 0);

    for (size_t i = 0; i < ca_paths->count; i++)
        if (!trust_file(context, store, ca_paths->items[i], err))
            return fail_context(err, "tls.client_cas");
    return true;
}

/* A name that holds a NUL or is too long counts as none, since a part of it could be another's. */
static char *text_of(const ASN1_STRING *string)
{
    unsigned char *bytes = NULL;
    int length = ASN1_STRING_to_UTF8(&bytes, string);
    bool is_usable =
        length > 0 && length <= MAX_NAME_LENGTH && !memchr(bytes, '\0', (size_t)length);
    char *text = is_usable ? xformat("%.*s", length, bytes) : NULL;

    OPENSSL_free(bytes);
    return text;
}

static char *common_name(const X509 *x509)
{
    const X509_NAME *subject = X509_get_subject_name(x509);
    int index = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);

    return index < 0 ? NULL
                     : text_of(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index)));
}

static char *first_alternative_name(const X509 *x509)
{
    GENERAL_NAMES *names = X509_get_ext_d2i(x509, NID_subject_alt_name, NULL, NULL);
    char *text = NULL;

    for (int i = 0; !text && i < sk_GENERAL_NAME_num(names); i++) {
        const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);

        if (name->type == GEN_DNS || name->type == GEN_URI || name->type == GEN_EMAIL)
            text = text_of(name->d.ia5);
    }
    GENERAL_NAMES_free(names);
    return text;
}

char *client_certificate_name(const SSL *ssl, int64_t *expires)
{
    X509 *x509 = SSL_get0_peer_certificate(ssl);

    if (!x509 || SSL_get_verify_result(ssl) != X509_V_OK)
        return NULL;
    *expires = certificate_expiry(&(struct certificate){ x509 }) * SECOND;
    return common_name(x509) ?: first_alternative_name(x509) ?: xstrdup("");
}
