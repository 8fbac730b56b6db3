/* POST /api/v1/doctor?ns=HOST, with { "name", "reference", "platform" }, answers { "steps" }.
 * The name is routed as a pull's would be, so only a configured upstream is ever probed. */
#include <string.h>

#include "common/encoding.h"
#include "registry/api/request.h"
#include "registry/doctor/diagnosis.h"
#include "registry/pull/imported.h"
#include "registry/pull/pushed.h"

static bool find_target(struct request *request, const char *name,
                        const struct reference *reference, json_t *findings)
{
    struct target *target = &request->target;
    AUTO(target_drop) struct target default_target = { 0 };
    struct error err;

    bool routed = route_name(request, name, target, &err);

    if (routed && !target->upstream &&
        route_default_upstream(request, &target->repo, &default_target) &&
        !pushed_exists(request->api->cache, &target->repo)) {
        *target = default_target;
        default_target.upstream = NULL;
    }
    if (imported_find(request->api->cache, &target->repo, UPSTREAM_MANIFEST, reference,
                      &target->repo)) {
        target_drop(target);
        return step_passed(findings, "upstream", "none: the image was imported");
    }
    if (!routed)
        return step_error(findings, "upstream", &err, "correct the name, or the server's config");
    target->requester = (struct requester){ .via = request->api->via };
    if (!target->upstream)
        return step_passed(findings, "upstream", "none: %s is pushed here", target->repo.name);
    return step_passed(findings, "upstream", "%s is configured", target->repo.host);
}

bool serve_doctor(struct request *request, struct error *err)
{
    const struct buf *text = &request->body;
    json_auto_t *body = json_decode(text->data, text->length, 0, NULL);
    const char *name = json_member(body, "name"), *version = json_member(body, "reference");
    const char *wanted = json_member(body, "platform");
    struct platform platform;
    struct reference reference;

    if (!name || !version || !wanted)
        return fail(err, ERR_INVALID,
                    "the body must be a JSON object with a name, a reference and a platform");
    if (!name_check(name, err) || !reference_parse(version, &reference, err) ||
        !platform_parse(wanted, &platform, err))
        return false;

    json_t *findings = json_array();

    if (cache_diagnose_disk(request->api->cache, findings) &&
        find_target(request, name, &reference, findings))
        cache_diagnose(request->api->cache, &request->target, &reference, &platform, findings);
    return reply_json(request, MHD_HTTP_OK, TYPE_JSON, json_pack("{so}", "steps", findings));
}
