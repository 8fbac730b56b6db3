#include "common/oci/attachment.h"

#include <stdio.h>
#include <string.h>

#include "common/encoding.h"

#define HEX_LENGTH (2 * (size_t)ATTACHMENT_TAG_BYTES)

static const char *const suffixes[ATTACHMENT_TAG_COUNT] = {
    [TAG_REFERRERS] = "",
    [TAG_SIGNATURE] = ".sig",
    [TAG_ATTESTATION] = ".att",
    [TAG_SBOM] = ".sbom",
};

struct reference attachment_tag(const struct digest *subject, enum attachment_tag kind)
{
    struct reference reference = { 0 };
    char hex[HEX_LENGTH + 1];

    hex_encode(hex, subject->bytes, ATTACHMENT_TAG_BYTES);
    snprintf(reference.tag, sizeof reference.tag, "%s-%s%s",
             digest_algorithm_name(subject->algorithm), hex, suffixes[kind]);
    return reference;
}

bool attachment_tag_parse(const char *tag, struct digest *subject, enum attachment_tag *kind)
{
    const char *sha256 = text_after(tag, "sha256-"), *hex = sha256 ?: text_after(tag, "sha512-");

    *subject = (struct digest){ sha256 ? DIGEST_SHA256 : DIGEST_SHA512 };
    if (!hex || strlen(hex) < HEX_LENGTH || !hex_decode(subject->bytes, hex, ATTACHMENT_TAG_BYTES))
        return false;
    for (*kind = 0; *kind < ATTACHMENT_TAG_COUNT; ++*kind)
        if (text_equal(hex + HEX_LENGTH, suffixes[*kind]))
            return true;
    return false;
}

bool attachment_tag_fits(enum attachment_tag kind, bool is_index)
{
    return is_index == (kind == TAG_REFERRERS);
}
