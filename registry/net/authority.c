#include "registry/net/authority.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/x509v3.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/encoding.h"
#include "common/file.h"
#include "registry/net/names.h"

#define DAY ((int64_t)24 * 60 * 60)
#define AUTHORITY_LIFETIME (DAY * 365 * 20)
#define SERVER_LIFETIME (90 * DAY)
#define SERVER_RENEWAL_AGE (30 * DAY)
/* A node that has just booted may not have its clock right. */
#define BACKDATING (7 * DAY)

struct extension {
    int nid;
    const char *value;
};

static bool set_serial(X509 *x509)
{
    uint64_t serial;

    random_bytes(&serial, sizeof serial);
    return ASN1_INTEGER_set_uint64(X509_get_serialNumber(x509), serial | 1);
}

/* Fills in everything but the issuer, the extensions and the signature. */
static bool new_certificate(struct certificate *out, const char *subject, int64_t from,
                            int64_t until)
{
    out->key = EVP_EC_gen("P-256");
    out->x509 = must(X509_new());
    return out->key && X509_set_version(out->x509, X509_VERSION_3) && set_serial(out->x509) &&
           X509_set_pubkey(out->x509, out->key) &&
           ASN1_TIME_set(X509_getm_notBefore(out->x509), from) &&
           ASN1_TIME_set(X509_getm_notAfter(out->x509), until) &&
           X509_NAME_add_entry_by_NID(X509_get_subject_name(out->x509), NID_commonName,
                                      MBSTRING_ASC, (const unsigned char *)subject, -1, -1, 0);
}

static bool sign(X509 *x509, const struct certificate *issuer, const struct extension *extensions,
                 size_t count)
{
    bool ok = X509_set_issuer_name(x509, X509_get_subject_name(issuer->x509));
    X509V3_CTX context = { 0 };

    X509V3_set_ctx(&context, issuer->x509, x509, NULL, NULL, 0);
    for (size_t i = 0; ok && i < count; i++) {
        X509_EXTENSION *extension =
            X509V3_EXT_nconf_nid(NULL, &context, extensions[i].nid, extensions[i].value);

        ok = extension && X509_add_ext(x509, extension, -1);
        X509_EXTENSION_free(extension);
    }
    /* No digest: each kind of key has its default, and Ed25519 allows no other. */
    return ok && X509_sign(x509, issuer->key, NULL) > 0;
}

static bool generate(int64_t now, struct certificate *out, struct error *err)
{
    static const struct extension extensions[] = {
        { NID_basic_constraints, "critical,CA:TRUE,pathlen:0" },
        { NID_key_usage, "critical,keyCertSign,cRLSign" },
        { NID_subject_key_identifier, "hash" },
    };
    char subject[32];
    uint32_t mark;

    /* Trust stores look authorities up by subject, and a node may trust several. */
    random_bytes(&mark, sizeof mark);
    snprintf(subject, sizeof subject, "Stowage CA %08x", mark);
    if (!new_certificate(out, subject, now - BACKDATING, now + AUTHORITY_LIFETIME) ||
        !sign(out->x509, out, extensions, LENGTH(extensions)))
        return fail(err, ERR_IO, "making a certificate authority: %s", openssl_reason());
    return true;
}

static bool is_missing(const char *path)
{
    struct stat st;

    return lstat(path, &st) < 0 && errno == ENOENT;
}

static bool write_new(const char *cert_path, const char *key_path, int64_t now, struct error *err)
{
    AUTO(certificate_drop) struct certificate authority = { 0 };
    AUTO(buf_drop) struct buf pem = { 0 };

    if (!generate(now, &authority, err))
        return false;
    certificate_pem(&authority, &pem);
    return file_replace(cert_path, pem.data, pem.length, 0644, err) &&
           certificate_save_key(&authority, key_path, err);
}

/* The certificate is staged before the key is written and gets its name last, so that a crash at
 * any point leaves either no authority or one that the next start completes. */
static bool create_if_absent(const char *folder, const char *cert_path, const char *key_path,
                             int64_t now, struct error *err)
{
    AUTO(drop_str) char *staged = xformat("%s.new", cert_path);

    if (!is_missing(cert_path))
        return true;
    if (is_missing(key_path) &&
        !(file_make_folders(folder, 0755, err) && write_new(staged, key_path, now, err)))
        return false;
    if (is_missing(staged))
        return true;
    if (rename(staged, cert_path) < 0)
        return fail_errno(err, "creating %s", cert_path);

    AUTO(drop_str) char *parent = xformat("%s/..", folder);
    return file_sync_folder(AT_FDCWD, folder, err) && file_sync_folder(AT_FDCWD, parent, err);
}

bool authority_open(const char *folder, int64_t now, struct certificate *out, struct error *err)
{
    AUTO(drop_str) char *cert_path = xformat("%s/" AUTHORITY_CERT_FILE, folder);
    AUTO(drop_str) char *key_path = xformat("%s/" AUTHORITY_KEY_FILE, folder);
    struct error cause;

    if (!create_if_absent(folder, cert_path, key_path, now, err))
        return false;
    if (authority_load(cert_path, key_path, now, out, &cause))
        return true;
    return fail(err, cause.kind,
                "the certificate authority is unusable: %s" FIX
                "restore it from a backup, or remove %s to make a new one, which every client must "
                "then be given",
                error_message(&cause).text, folder);
}

bool authority_load(const char *cert_path, const char *key_path, int64_t now,
                    struct certificate *out, struct error *err)
{
    if (!certificate_load(cert_path, key_path, out, err))
        return false;
    if (X509_check_ca(out->x509) != 1)
        return fail(err, ERR_INVALID,
                    "%s may not sign certificates: it lacks CA:TRUE or keyCertSign", cert_path);
    if (certificate_expiry(out) <= now)
        return fail(err, ERR_INVALID, "%s has expired, or this machine's clock is wrong",
                    cert_path);
    return true;
}

/* An intermediate authority has to be sent along; a root does not. */
static void attach_issuers(struct certificate *out, const struct certificate *authority)
{
    int flags = X509_ADD_FLAG_UP_REF | X509_ADD_FLAG_NO_SS;

    out->issuers = must(sk_X509_new_null());
    X509_add_cert(out->issuers, authority->x509, flags);
    X509_add_certs(out->issuers, authority->issuers, flags);
}

bool authority_issue(const struct certificate *authority, const struct strings *names, int64_t now,
                     struct certificate *out, struct error *err)
{
    AUTO(buf_drop) struct buf alternatives = { 0 };
    int64_t until = MIN(now + SERVER_LIFETIME, certificate_expiry(authority));

    for (size_t i = 0; i < names->count; i++)
        buf_printf(&alternatives, "%s%s:%s", i ? "," : "",
                   name_is_address(names->items[i]) ? "IP" : "DNS", names->items[i]);

    const struct extension extensions[] = {
        { NID_basic_constraints, "critical,CA:FALSE" },
        { NID_key_usage, "critical,digitalSignature" },
        { NID_ext_key_usage, "serverAuth" },
        { NID_subject_key_identifier, "hash" },
        { NID_authority_key_identifier, "keyid,issuer" },
        { NID_subject_alt_name, alternatives.data },
    };
    if (!new_certificate(out, "Stowage server", now - BACKDATING, until) ||
        !sign(out->x509, authority, extensions, LENGTH(extensions)))
        return fail(err, ERR_IO, "issuing a certificate: %s", openssl_reason());
    attach_issuers(out, authority);
    return true;
}

bool authority_should_renew(int64_t issued_at, int64_t now)
{
    return now > issued_at + SERVER_RENEWAL_AGE || now < issued_at - DAY;
}
