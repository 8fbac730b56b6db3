#include "registry/images/attachments.h"

#include <stdio.h>
#include <string.h>

#include "common/encoding.h"

/* "sha256-HEX" and a suffix. The distribution specification cuts a longer digest to 64 digits. */
static struct reference tag_for(const struct digest *subject, const char *suffix)
{
    struct reference reference = { 0 };

    snprintf(reference.tag, sizeof reference.tag, "%.71s%s", digest_text(subject).text, suffix);
    *strchr(reference.tag, ':') = '-';
    return reference;
}

bool attachments_use_tag(const char *tag)
{
    return text_after(tag, "sha256-") || text_after(tag, "sha512-");
}

static bool find_tagged(struct cache *cache, const struct target *target, struct reference tag,
                        struct buf *found, struct error *err)
{
    AUTO(document_drop) struct document document = { 0 };
    enum outcome outcome;

    if (!cache_manifest(cache, target, &tag, &document, &outcome, err))
        return err->kind == ERR_NOT_FOUND;
    buf_add(found, &document.digest, sizeof document.digest);
    return true;
}

/* Stops once it has more than the limit, which is enough for the caller to notice. */
static bool find_referrers(struct cache *cache, const struct target *target,
                           const struct digest *subject, struct buf *found, struct error *err)
{
    struct digest_text last = { "" };

    for (size_t count = 0; count <= ATTACHMENTS_MAX_COUNT;) {
        struct page_query query = { ATTACHMENTS_MAX_COUNT, count ? last.text : NULL };
        AUTO(page_drop) struct page page = { 0 };
        struct digest digest;

        if (!cache_referrers(cache, target, subject, &query, &page, err))
            return false;
        if (page.partial)
            return fail(err, ERR_UPSTREAM, "%s did not give a list of referrers",
                        target->repo.host);
        for (size_t i = 0; i < json_array_size(page.items) && count <= ATTACHMENTS_MAX_COUNT; i++) {
            if (!digest_parse(json_member(json_array_get(page.items, i), "digest") ?: "", &digest,
                              err))
                return fail_context(err, "in a list of referrers");
            buf_add(found, &digest, sizeof digest);
            last = digest_text(&digest);
            count++;
        }
        if (!page.next || json_array_size(page.items) == 0)
            break;
    }
    return true;
}

bool attachments_find(struct cache *cache, const struct target *target,
                      const struct digest *subject, enum attachment_source source,
                      struct buf *found, struct error *err)
{
    static const char *const cosign_suffixes[ATTACHMENT_SOURCE_COUNT] = {
        [ATTACHMENT_SIGNATURE_TAG] = ".sig",
        [ATTACHMENT_ATTESTATION_TAG] = ".att",
        [ATTACHMENT_SBOM_TAG] = ".sbom",
    };

    if (source == ATTACHMENT_REFERRERS)
        return find_referrers(cache, target, subject, found, err);
    return find_tagged(cache, target, tag_for(subject, cosign_suffixes[source]), found, err);
}

bool attachments_stored_list(struct store *store, const struct repo *repo,
                             const struct digest *subject, struct digest *out)
{
    struct error ignored;
    struct tag tag;

    if (!repository_tag(store, repo, tag_for(subject, "").tag, &tag, &ignored))
        return false;
    *out = tag.digest;
    return true;
}
