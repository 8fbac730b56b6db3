/* Detects registries that mishandle HEAD requests.
 *
 * ECR Public answers a blob's HEAD with 401, storage that signs a URL for GET answers it with 403,
 * and gateways answer 400, 404, 405 or 501. Only a GET can tell, but Docker Hub counts a manifest's
 * GET as a pull, so the answers of a registry whose HEAD is known to work are believed. */
#include "registry/origin/upstream/private.h"

#define BROKEN_HEAD_LIFETIME (10 * MINUTE) /* until HEAD is tried again */

static struct head_support *support_of(const struct call *call)
{
    return &call->upstream->state->head[call->request->resource == UPSTREAM_BLOB];
}

bool head_is_broken(const struct call *call)
{
    return clock_ms() < support_of(call)->broken_until;
}

void head_note_working(const struct call *call)
{
    support_of(call)->works = true;
}

void head_note_broken(const struct call *call, int status)
{
    struct head_support *support = support_of(call);

    /* A server error or a closed connection may be temporary. */
    if (status == 501 || (status >= 400 && status < 500)) {
        support->works = false;
        support->broken_until = clock_ms() + BROKEN_HEAD_LIFETIME;
    }
}

bool head_failure_is_doubtful(const struct call *call, const struct error *err)
{
    const struct upstream *upstream = call->upstream;
    const struct head_support *support = support_of(call);
    bool works = support->works || (text_equal(upstream->host, DOCKER_HUB) &&
                                    !upstream->config->prefix && !support->broken_until);

    if (call->local || err->kind == ERR_MISCONFIGURED || err->kind == ERR_BUSY)
        return false;
    switch (call->status) {
    case 0:
        return call->hung_up && !works;
    case 400:
    case 405:
    case 406:
    case 411:
    case 501:
        return true;
    case 401:
    case 403:
    case 404:
        return !works || call->redirected;
    case 500:
    case 502:
        return !works;
    default:
        return false;
    }
}
