#include "tests/unit/check.h"

#include "common/buf.h"
#include "common/oci/manifest.h"

/* The JSON here is written with ' for ". */
#define DIGEST "'digest':'sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad'"
#define BLOB "{" DIGEST ",'size':3}"
#define CONFIG "'config':{'mediaType':'a/config'," DIGEST ",'size':2}"
#define V2(members) "{'schemaVersion':2," members "}"
#define INDEX_OF(type) V2("'manifests':[{'mediaType':'" type "'," DIGEST ",'size':3}]")

/* "TYPE ARTIFACT_TYPE SIZE...", with f after a foreign size and m after a manifest's. NULL if it is
 * refused. */
static char *describe(const char *quoted, struct error *err)
{
    AUTO(drop_str) char *json = xstrdup(quoted);
    AUTO(manifest_drop) struct manifest manifest = { 0 };
    struct buf out = { 0 };

    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    if (!manifest_parse(json, strlen(json), &manifest, err))
        return NULL;

    buf_printf(&out, "%s %s", manifest.media_type,
               manifest.artifact_type ? manifest.artifact_type : "-");
    for (size_t i = 0; i < manifest.child_count; i++)
        buf_printf(&out, " %ju%s%s", (uintmax_t)manifest.children[i].size,
                   manifest.children[i].foreign ? "f" : "",
                   manifest.children[i].is_manifest ? "m" : "");
    buf_add_str(&out, manifest.is_index ? " index" : "");
    buf_add_str(&out, manifest.subject.algorithm ? " subject" : "");
    return buf_take(&out);
}

static void check_manifest(const char *quoted, const char *wanted)
{
    struct error err;
    AUTO(drop_str) char *got = describe(quoted, &err);

    check_outcome(quoted, got, &err, wanted);
}

static void manifests_and_indexes_are_understood(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { V2(CONFIG ",'layers':[" BLOB ",{" DIGEST ",'size':5000000000}]"),
          MEDIA_OCI_MANIFEST " a/config 2 3 5000000000" },
        { V2("'mediaType':'" MEDIA_DOCKER_MANIFEST "'," CONFIG ",'layers':null"),
          MEDIA_DOCKER_MANIFEST " a/config 2" },
        { V2(CONFIG ",'artifactType':'a/sbom','subject':" BLOB),
          MEDIA_OCI_MANIFEST " a/sbom 2 subject" },
        { V2(CONFIG ",'layers':[{" DIGEST ",'size':1,'urls':['x']},{" DIGEST
                    ",'size':4,'mediaType':'a/b.foreign.c'}]"),
          MEDIA_OCI_MANIFEST " a/config 2 1f 4f" },
        { V2("'manifests':[" BLOB "]"), MEDIA_OCI_INDEX " - 3m index" },
        { INDEX_OF(MEDIA_DOCKER_LIST), MEDIA_OCI_INDEX " - 3m index" },
        { INDEX_OF("application/vnd.example.bundle+json"), MEDIA_OCI_INDEX " - 3m index" },
        { INDEX_OF("application/vnd.oci.image.layer.v1.tar+zstd"), MEDIA_OCI_INDEX " - 3 index" },
        { INDEX_OF("application/vnd.buildkit.cacheconfig.v0"), MEDIA_OCI_INDEX " - 3 index" },
        { INDEX_OF("application/vnd.oci.image.config.v1+json"), MEDIA_OCI_INDEX " - 3 index" },
        { V2("'mediaType':'" MEDIA_DOCKER_LIST "'"), MEDIA_DOCKER_LIST " - index" },
        { V2(CONFIG ",'x':'\\'[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[['"),
          MEDIA_OCI_MANIFEST " a/config 2" },
    };

    FOR_EACH (row, cases)
        check_manifest(row->input, row->wanted);
}

static void malformed_ones_name_the_mistake(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { "", "!not JSON" },
        { "<html>", "!not JSON" },
        { V2(CONFIG) "x", "!not JSON" },
        { V2(CONFIG "," CONFIG), "!duplicate" },
        { "[]", "!schemaVersion must be 2" },
        { "{'schemaVersion':1,'fsLayers':[]}", "!schemaVersion must be 2" },
        { V2("'layers':[]"), "!either" },
        { V2(CONFIG ",'manifests':[]"), "!not both" },
        { V2("'manifests':[],'layers':[" BLOB "]"), "!an index cannot have" },
        { V2("'mediaType':'" MEDIA_OCI_MANIFEST "','manifests':[]"), "!an index cannot have" },
        { V2("'mediaType':'a/b\\r\\nX: y'," CONFIG), "!mediaType" },
        { V2(CONFIG ",'layers':{}"), "!must be a list" },
        { V2(CONFIG ",'layers':[7]"), "!has no digest" },
        { V2("'config':{'digest':'sha256:12','size':1}"), "!in \"config\": digest" },
        { V2("'config':{" DIGEST ",'size':-1}"), "!size of 0 or more" },
        { V2("'config':{" DIGEST ",'size':'1'}"), "!size of 0 or more" },
        { V2(CONFIG ",'subject':{}"), "!in \"subject\"" },
        { "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "!limit of 32 levels" },
    };

    FOR_EACH (row, cases)
        check_manifest(row->input, row->wanted);
}

static void size_and_children_are_limited(UNUSED void **state)
{
    AUTO(buf_drop) struct buf json = { 0 };

    buf_add_str(&json, "{'schemaVersion':2,'manifests':[" BLOB);
    for (int i = 0; i < MANIFEST_MAX_CHILDREN; i++)
        buf_add_str(&json, "," BLOB);
    buf_add_str(&json, "]}");
    check_manifest(json.data, "!limit of 4096 entries");

    memset(buf_extend(&json, MANIFEST_MAX_SIZE), ' ', MANIFEST_MAX_SIZE);
    check_manifest(json.data, "!larger than the limit");
}

static void media_types_lose_their_parameters(UNUSED void **state)
{
    static const struct text_case cases[] = {
        { MEDIA_OCI_INDEX, MEDIA_OCI_INDEX },
        { "application/json ; charset=utf-8", "application/json" },
        { "", "refused" },
        { "json", "refused" },
        { "a/", "refused" },
        { "a/b/c", "refused" },
        { "a/b\r\nX: y", "refused" },
    };
    char type[MEDIA_TYPE_MAX_LENGTH + 1];

    FOR_EACH (row, cases)
        check_text(row->input, media_type_parse(row->input, type) ? type : "refused", row->wanted);
    assert_false(media_type_parse(NULL, type));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(manifests_and_indexes_are_understood),
        cmocka_unit_test(malformed_ones_name_the_mistake),
        cmocka_unit_test(size_and_children_are_limited),
        cmocka_unit_test(media_types_lose_their_parameters),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
