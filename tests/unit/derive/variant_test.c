#include "registry/derive/variant.h"

#include "registry/derive/rewrite.h"
#include "tests/unit/check.h"

#define PULL MEDIA_DOCKER_MANIFEST ", " MEDIA_OCI_MANIFEST ", " MEDIA_OCI_INDEX ", */*"
#define OCI_TAR "application/vnd.oci.image.layer.v1.tar"
#define OCI_CONFIG "application/vnd.oci.image.config.v1+json"
#define DOCKER_CONFIG "application/vnd.docker.container.image.v1+json"
#define DOCKER_LAYER "application/vnd.docker.image.rootfs."

#define HEX(two) two two two two two two two two
#define DIGEST(two) "sha256:" HEX(two) HEX(two) HEX(two) HEX(two)
#define ITEM(type, two, size, more) \
    "{'mediaType':'" type "','digest':'" DIGEST(two) "','size':" #size more "}"
#define LAYER(type, more) ITEM(type, "11", 1048576, more)
#define NOTE(key) ",'annotations':{'" key "':'x'}"
#define IMAGE(config, layers, more) \
    "{'schemaVersion':2,'config':" ITEM(config, "cc", 2, "") ",'layers':[" layers "]" more "}"
#define INDEX(entries, more) "{'schemaVersion':2,'manifests':[" entries "]" more "}"

/* The cases are written with single quotes. */
static char *as_json(const char *text)
{
    char *json = xstrdup(text);

    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    return json;
}

static struct manifest parse(const char *text)
{
    AUTO(drop_str) char *json = as_json(text);
    struct manifest manifest = { 0 };
    struct error err;

    if (!manifest_parse(json, strlen(json), &manifest, &err))
        check_failed(text, error_message(&err).text, "a manifest");
    return manifest;
}

static struct digest digest(const char *text)
{
    struct digest result = { 0 };
    struct error err;

    assert_true(digest_parse(text, &result, &err));
    return result;
}

static const char *yes_or_no(bool answer)
{
    return answer ? "yes" : "no";
}

static void user_agents(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "containerd/1.6.20~ds1", "yes" },
        { "containerd/v1.7.11-k3s2", "yes" },
        { "containerd/v1.10.0", "yes" },
        { "containerd/2.0.0+unknown", "yes" },
        { "containerd/v1.5.18", "no" },
        { "cri-o/1.30.4 go/go1.22.5 os/linux arch/amd64", "yes" },
        { "cri-o/1.11.16 go/go1.10 os/linux arch/amd64", "no" },
        { "containers/5.23.1 (github.com/containers/image)", "yes" },
        { "skopeo/1.9.3", "yes" },
        { "docker/23.0.0 go/go1.19.5 os/linux UpstreamClient(Docker-Client/20.10.1)", "yes" },
        { "docker/28.1.1 go/go1.23.8 containerd-client/2.0.5+unknown", "yes" },
        { "docker/20.10.24+dfsg1 go/go1.19.8 UpstreamClient(Docker-Client/27.0.1)", "no" },
        { "docker/dev go/go1.23.8", "no" },
        { "buildkit/v0.16", "no" },
        { "Buildah/1.37.0", "no" },
        { "cosign/v2.4.0 go-containerregistry/v0.20.1", "no" },
        { "Helm/3.16.1 containerd/1.7.12", "no" },
        { "stowage/0.1.0", "no" },
        { "containerd/", "no" },
        { "containerd/2", "no" },
        { "containerd/2.", "no" },
        { "containerd/99999999999999999999.0", "no" },
        { "", "no" },
    };

    FOR_EACH (row, cases)
        check_text(row->input, yes_or_no(variant_suits(row->input, PULL)), row->wanted);
    assert_false(variant_suits(NULL, PULL));
}

static void accept_headers(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { MEDIA_OCI_INDEX "," MEDIA_OCI_MANIFEST ",", "yes" },
        { MEDIA_OCI_INDEX ";q=0.9 ,\t" MEDIA_OCI_MANIFEST, "yes" },
        { MEDIA_OCI_MANIFEST ", */*", "no" },
        { MEDIA_OCI_INDEX ", */*", "no" },
        { MEDIA_DOCKER_MANIFEST ", " MEDIA_DOCKER_LIST, "no" },
        { MEDIA_OCI_INDEX "x, " MEDIA_OCI_MANIFEST, "no" },
        { "*/*", "no" },
        { ",, ", "no" },
        { "", "no" },
    };

    FOR_EACH (row, cases)
        check_text(row->input, yes_or_no(variant_suits("containerd/2.1.0", row->input)),
                   row->wanted);
    assert_false(variant_suits("containerd/2.1.0", NULL));
}

static void layers_worth_converting(UNUSED void **state)
{
    static const char *const names[] = {
        [LAYER_OTHER] = "other", [LAYER_GZIP] = "gzip", [LAYER_TAR] = "tar"
    };
    static const struct text_case cases[] = {
        { LAYER(OCI_TAR "+gzip", NOTE("org.example.note")), "gzip" },
        { LAYER(DOCKER_LAYER "diff.tar.gzip", ""), "gzip" },
        { LAYER(OCI_TAR, ""), "tar" },
        { LAYER(DOCKER_LAYER "diff.tar", ",'annotations':7"), "tar" },
        { ITEM(OCI_TAR "+gzip", "11", 1048575, ""), "other" },
        { LAYER(OCI_TAR "+zstd", ""), "other" },
        { LAYER(OCI_TAR "+gzip+encrypted", ""), "other" },
        { LAYER(OCI_TAR "+gzip", ",'urls':['https://example.test/layer']"), "other" },
        { LAYER(DOCKER_LAYER "foreign.diff.tar.gzip", ""), "other" },
        { LAYER("application/vnd.oci.image.layer.nondistributable.v1.tar+gzip", ""), "other" },
        { LAYER("application/vnd.in-toto+json", ""), "other" },
        { LAYER(OCI_TAR "+gzip", NOTE("containerd.io/snapshot/stargz/toc.digest")), "other" },
        { LAYER(OCI_TAR "+gzip", NOTE("containerd.io/snapshot/nydus-bootstrap")), "other" },
        { LAYER(OCI_TAR, NOTE("containerd.io/snapshot/overlaybd/blob-digest")), "other" },
        { LAYER(OCI_TAR, NOTE("io.github.containers.zstd-chunked.manifest-checksum")), "other" },
    };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *text = xformat(IMAGE(OCI_CONFIG, "%s", ""), row->input);
        AUTO(manifest_drop) struct manifest manifest = parse(text);

        check_text(row->input, names[layer_compression(&manifest.children[1])], row->wanted);
    }
}

static void manifests_worth_converting(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { IMAGE(OCI_CONFIG, LAYER(OCI_TAR, ""), ""), "yes" },
        { IMAGE(DOCKER_CONFIG, LAYER(DOCKER_LAYER "foreign.diff.tar.gzip", ""), ""), "yes" },
        { IMAGE(DOCKER_CONFIG, LAYER(DOCKER_LAYER "diff.tar.gzip+encrypted", ""), ""), "no" },
        { IMAGE("application/vnd.cncf.helm.config.v1+json", LAYER(OCI_TAR, ""), ""), "no" },
        { IMAGE("application/vnd.oci.empty.v1+json", LAYER(OCI_TAR, ""), ""), "no" },
        { IMAGE(OCI_CONFIG, "", ",'artifactType':'application/x'"), "no" },
        { IMAGE(OCI_CONFIG, "", ",'mediaType':'application/x'"), "no" },
        { IMAGE(OCI_CONFIG, "", ",'subject':" ITEM(MEDIA_OCI_MANIFEST, "55", 2, "")), "no" },
        { IMAGE(OCI_CONFIG, "", NOTE("com.amazon.soci.index-digest")), "no" },
        { INDEX("", ""), "yes" },
        { INDEX("", ",'artifactType':'application/x'"), "no" },
    };

    FOR_EACH (row, cases) {
        AUTO(manifest_drop) struct manifest manifest = parse(row->input);

        check_text(row->input, yes_or_no(rewrite_applies(&manifest)), row->wanted);
    }
}

static void entries_worth_following(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { LAYER(MEDIA_OCI_MANIFEST, ""), "yes" },
        { LAYER(MEDIA_DOCKER_LIST, ""), "yes" },
        { LAYER(OCI_TAR "+gzip", ""), "no" },
        { LAYER(MEDIA_OCI_MANIFEST, NOTE("vnd.docker.reference.type")), "no" },
        { LAYER(MEDIA_OCI_MANIFEST, NOTE("com.amazon.soci.index-digest")), "no" },
    };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *text = xformat(INDEX("%s", ""), row->input);
        AUTO(manifest_drop) struct manifest manifest = parse(text);

        check_text(row->input, yes_or_no(entry_is_image(&manifest.children[0])), row->wanted);
    }
}

static void diff_ids(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "{'rootfs':{'diff_ids':['" DIGEST("ab") "']}}", DIGEST("ab") },
        { "{'rootfs':{'diff_ids':[]}}", "!does not list 1" },
        { "{'rootfs':{'diff_ids':['sha256:ab']}}", "!is not a digest" },
        { "{'rootfs':{'diff_ids':[null]}}", "!is not a digest" },
        { "{'rootfs':7}", "!does not list 1" },
        { HEX("[[[[["), "!nests deeper" },
        { "[", "!is not JSON" },
        { "", "!is not JSON" },
    };

    FOR_EACH (row, cases) {
        AUTO(drop_str) char *json = as_json(row->input);
        struct digest id = { 0 };
        struct error err;
        bool ok = diff_ids_parse(json, strlen(json), &id, 1, &err);

        check_outcome(row->input, ok ? digest_text(&id).text : NULL, &err, row->wanted);
    }
}

/* Replaces the child at `position` by 22..., 9 bytes long, in a manifest that was 55... */
static void check_rewrite(const char *before, size_t position, const char *after)
{
    AUTO(manifest_drop) struct manifest source = parse(before);
    AUTO(manifest_drop) struct manifest wanted = parse(after);
    AUTO(document_drop) struct document variant = { 0 };
    AUTO(drop_str) char *text = json_dumps(wanted.root, JSON_COMPACT | JSON_SORT_KEYS);
    struct digest name = digest(DIGEST("55"));
    struct derived parts[4] = { 0 };

    assert_false(rewrite(&source, &name, parts, NULL, &variant));
    parts[position] = (struct derived){ digest(DIGEST("22")), 9 };
    assert_true(rewrite(&source, &name, parts, NULL, &variant));
    check_text(before, variant.body.data, text);
    check_text(before, variant.media_type, wanted.media_type);
}

#define FROM_SOURCE "'vnd.stowage.source.digest':'" DIGEST("55") "'"
#define URLS ",'urls':['https://example.test/layer']"
#define ATTESTS(two) ",'annotations':{'vnd.docker.reference.digest':'" DIGEST(two) "'}"

/* clang-format off */
static void docker_image_becomes_oci(UNUSED void **state)
{
    check_rewrite(
        IMAGE(DOCKER_CONFIG,
              LAYER(DOCKER_LAYER "foreign.diff.tar.gzip", URLS) ","
              LAYER(DOCKER_LAYER "diff.tar.gzip", ",'data':'AA=='" NOTE("kept")) ","
              LAYER(DOCKER_LAYER "diff.tar.gzip", ""),
              ",'mediaType':'" MEDIA_DOCKER_MANIFEST "','unknown':1" NOTE("kept")),
        2,
        IMAGE(OCI_CONFIG,
              LAYER("application/vnd.oci.image.layer.nondistributable.v1.tar+gzip", URLS) ","
              ITEM(OCI_TAR "+zstd", "22", 9, NOTE("kept")) ","
              LAYER(OCI_TAR "+gzip", ""),
              ",'mediaType':'" MEDIA_OCI_MANIFEST "','unknown':1,"
              "'annotations':{'kept':'x'," FROM_SOURCE "}"));
}

static void index_changes_only_what_was_converted(UNUSED void **state)
{
    check_rewrite(
        INDEX(ITEM(MEDIA_DOCKER_MANIFEST, "aa", 5, ",'platform':{'os':'linux'}") ","
              ITEM(MEDIA_DOCKER_MANIFEST, "bb", 5, "") ","
              ITEM(MEDIA_OCI_MANIFEST, "a1", 5, ATTESTS("aa")) ","
              ITEM(MEDIA_OCI_MANIFEST, "b1", 5, ATTESTS("bb")),
              ",'mediaType':'" MEDIA_DOCKER_LIST "','annotations':null"),
        0,
        INDEX(ITEM(MEDIA_OCI_MANIFEST, "22", 9, ",'platform':{'os':'linux'}") ","
              ITEM(MEDIA_DOCKER_MANIFEST, "bb", 5, "") ","
              ITEM(MEDIA_OCI_MANIFEST, "a1", 5, ATTESTS("22")) ","
              ITEM(MEDIA_OCI_MANIFEST, "b1", 5, ATTESTS("bb")),
              ",'mediaType':'" MEDIA_OCI_INDEX "','annotations':{" FROM_SOURCE "}"));
    check_rewrite(
        INDEX(ITEM(MEDIA_DOCKER_LIST, "aa", 5, ""), ""),
        0,
        INDEX(ITEM(MEDIA_OCI_INDEX, "22", 9, ""),
              ",'mediaType':'" MEDIA_OCI_INDEX "','annotations':{" FROM_SOURCE "}"));
}
/* clang-format on */

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(user_agents),
        cmocka_unit_test(accept_headers),
        cmocka_unit_test(layers_worth_converting),
        cmocka_unit_test(manifests_worth_converting),
        cmocka_unit_test(entries_worth_following),
        cmocka_unit_test(diff_ids),
        cmocka_unit_test(docker_image_becomes_oci),
        cmocka_unit_test(index_changes_only_what_was_converted),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
