#include "registry/net/identity.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/file.h"
#include "common/log.h"
#include "common/thread.h"
#include "registry/net/authority.h"
#include "registry/net/client_certificate.h"
#include "registry/net/names.h"
#include "registry/net/tls.h"

#define CHECK_INTERVAL SECOND

struct identity {
    const struct config *config;
    char *ca_path; /* NULL with a configured certificate */
    pthread_t thread;
    bool running;
    struct latch stop;

    /* Only the refresh thread uses these. */
    struct certificate loaded; /* the authority, or else the configured certificate */
    struct file_stamp cert_stamp, key_stamp;
    struct file_stamp *client_ca_stamps;
    bool retry_load, client_cas_changed;
    int64_t issued_at;
    struct error last_logged;

    /* Written by the thread alone, under the lock. */
    pthread_mutex_t lock;
    SSL_CTX *context;
    struct strings names;
    struct buf ca_pem;
    int64_t expiry;
};

static int64_t seconds_now(void)
{
    return clock_wall_ms() / SECOND;
}

/* The configured pair of files, whichever kind it is; NULL for the data folder's authority. */
static const char *cert_path(const struct config_tls *tls)
{
    return tls->cert ?: tls->ca_cert;
}

static const char *key_path(const struct config_tls *tls)
{
    return tls->cert ? tls->key : tls->ca_key;
}

static bool files_changed(struct identity *identity)
{
    const struct config_tls *tls = &identity->config->tls;

    if (!cert_path(tls))
        return false;

    bool cert_changed = file_changed(cert_path(tls), &identity->cert_stamp);
    return file_changed(key_path(tls), &identity->key_stamp) || cert_changed;
}

static void check_client_cas(struct identity *identity)
{
    const struct strings *paths = &identity->config->tls.client_cas;

    for (size_t i = 0; i < paths->count; i++)
        identity->client_cas_changed |=
            file_changed(paths->items[i], &identity->client_ca_stamps[i]);
}

static bool load_configured(const struct config_tls *tls, struct certificate *out,
                            struct error *err)
{
    if (tls->cert)
        return certificate_load(tls->cert, tls->key, out, err) ||
               fail_context(err, "tls.cert and tls.key");
    return authority_load(tls->ca_cert, tls->ca_key, seconds_now(), out, err) ||
           fail_context(err, "tls.ca_cert and tls.ca_key");
}

/* Serves `source`, or a certificate issued from it, from now on. Takes `names` if it succeeds. */
static bool present(struct identity *identity, const struct certificate *source,
                    struct strings *names, struct error *err)
{
    AUTO(certificate_drop) struct certificate issued = { 0 };
    const struct certificate *shown = identity->ca_path ? &issued : source;
    const struct strings *client_cas = &identity->config->tls.client_cas;
    int64_t now = seconds_now();

    if (identity->ca_path && !authority_issue(source, names, now, &issued, err))
        return false;

    SSL_CTX *context = tls_context_new(shown, err);
    if (!context)
        return false;
    if (client_cas->count && !client_certificates_request(context, client_cas, err)) {
        SSL_CTX_free(context);
        return false;
    }
    identity->client_cas_changed = false;
    identity->issued_at = now;

    LOCKED(&identity->lock);
    SSL_CTX_free(identity->context);
    identity->context = context;
    identity->expiry = certificate_expiry(shown);
    strings_drop(&identity->names);
    identity->names = *names;
    *names = (struct strings){ 0 };
    buf_drop(&identity->ca_pem);
    if (identity->ca_path)
        certificate_pem(source, &identity->ca_pem);
    return true;
}

static bool gather_names(const struct identity *identity, const struct certificate *source,
                         struct strings *names, struct error *err)
{
    if (!identity->ca_path)
        certificate_names(source, names);
    return names_gather(identity->config, names, err);
}

/* Switches to `source`, and takes ownership of it on success. */
static bool adopt(struct identity *identity, struct certificate *source, struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };

    if (!gather_names(identity, source, &names, err))
        log_event(LOG_WARN, "own addresses are unknown; list them in tls.names", LOG_ERR(err));
    if (!present(identity, source, &names, err))
        return false;
    if (identity->expiry <= seconds_now())
        log_event(LOG_WARN, "certificate has expired",
                  LOG_STR("path", cert_path(&identity->config->tls)));

    certificate_drop(&identity->loaded);
    identity->loaded = *source;
    *source = (struct certificate){ 0 };
    return true;
}

static bool reload_if_changed(struct identity *identity, struct error *err)
{
    AUTO(certificate_drop) struct certificate source = { 0 };
    const struct config_tls *tls = &identity->config->tls;

    if (!files_changed(identity) && !identity->retry_load)
        return true;

    /* The error may be temporary although the files stay the same, such as EMFILE. */
    identity->retry_load = !load_configured(tls, &source, err) || !adopt(identity, &source, err);
    if (!identity->retry_load)
        log_event(LOG_INFO, "certificate reloaded", LOG_STR("path", cert_path(tls)));
    return !identity->retry_load;
}

static void log_reissue(const struct strings *names)
{
    AUTO(buf_drop) struct buf list = { 0 };

    for (size_t i = 0; i < names->count; i++)
        buf_printf(&list, "%s%s", i ? "," : "", names->items[i]);
    log_event(LOG_INFO, "certificate reissued", LOG_STR("names", list.data));
}

static bool follow_names(struct identity *identity, struct error *err)
{
    AUTO(strings_drop) struct strings names = { 0 };
    bool is_due = identity->ca_path && authority_should_renew(identity->issued_at, seconds_now());

    /* If the addresses cannot be listed, assume that they have not changed. */
    bool differ = gather_names(identity, &identity->loaded, &names, err) &&
                  !names_equal(&names, &identity->names);
    bool has_new_cas = identity->client_cas_changed;
    if (!differ && !is_due && !has_new_cas)
        return true;
    if (!present(identity, &identity->loaded, &names, err))
        return false;
    if (has_new_cas)
        log_event(LOG_INFO, "client CAs reloaded",
                  LOG_NUM("files", identity->config->tls.client_cas.count));
    if (identity->ca_path)
        log_reissue(&identity->names);
    return true;
}

static void keep_current(void *arg)
{
    struct identity *identity = arg;

    while (latch_sleep(&identity->stop, CHECK_INTERVAL)) {
        struct error of_files = { 0 }, of_names = { 0 }, none = { 0 };

        check_client_cas(identity);

        bool loaded = reload_if_changed(identity, &of_files);
        bool followed = follow_names(identity, &of_names);
        const struct error *err = !loaded ? &of_files : !followed ? &of_names : &none;

        if (err->kind && !text_equal(err->cause, identity->last_logged.cause))
            log_event(LOG_WARN, "keeping the current certificate", LOG_ERR(err));
        identity->last_logged = *err;
    }
}

static bool load_first(struct identity *identity, struct certificate *out, struct error *err)
{
    const struct config_tls *tls = &identity->config->tls;

    if (cert_path(tls)) {
        identity->ca_path = tls->cert ? NULL : xstrdup(tls->ca_cert);
        files_changed(identity);
        return load_configured(tls, out, err);
    }

    AUTO(drop_str) char *folder = xformat("%s/tls", identity->config->data_dir);
    identity->ca_path = xformat("%s/" AUTHORITY_CERT_FILE, folder);
    return authority_open(folder, seconds_now(), out, err);
}

struct identity *identity_open(const struct config *config, struct error *err)
{
    AUTO(identity_drop) struct identity *identity = xalloc(sizeof *identity);
    AUTO(certificate_drop) struct certificate source = { 0 };

    identity->config = config;
    identity->client_ca_stamps = xalloc(config->tls.client_cas.count * sizeof(struct file_stamp));
    check_client_cas(identity);
    if (!load_first(identity, &source, err) || !adopt(identity, &source, err) ||
        !thread_start(&identity->thread, "certificate", keep_current, identity, err))
        return NULL;
    identity->running = true;
    return TAKE(identity);
}

void identity_drop(struct identity **identity)
{
    struct identity *dropped = TAKE(*identity);

    if (!dropped)
        return;
    if (dropped->running) {
        latch_raise(&dropped->stop);
        pthread_join(dropped->thread, NULL);
    }
    certificate_drop(&dropped->loaded);
    SSL_CTX_free(dropped->context);
    strings_drop(&dropped->names);
    buf_drop(&dropped->ca_pem);
    free(dropped->client_ca_stamps);
    free(dropped->ca_path);
    free(dropped);
}

SSL_CTX *identity_context(struct identity *identity)
{
    LOCKED(&identity->lock);
    SSL_CTX_up_ref(identity->context);
    return identity->context;
}

const char *identity_ca_path(const struct identity *identity)
{
    return identity->ca_path;
}

bool identity_ca_pem(struct identity *identity, struct buf *out)
{
    LOCKED(&identity->lock);
    if (identity->ca_path)
        buf_add(out, identity->ca_pem.data, identity->ca_pem.length);
    return identity->ca_path != NULL;
}

int64_t identity_expiry(struct identity *identity)
{
    LOCKED(&identity->lock);
    return identity->expiry;
}

void identity_certificate_names(struct identity *identity, struct strings *out)
{
    LOCKED(&identity->lock);
    certificate_names(&(struct certificate){ SSL_CTX_get0_certificate(identity->context) }, out);
}

bool identity_has_name(struct identity *identity, const char *name)
{
    LOCKED(&identity->lock);
    return names_match(&identity->names, name);
}
