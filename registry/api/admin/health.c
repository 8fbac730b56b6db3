/* The routes that anyone may use: probes, and the CA certificate. */
#include "registry/api/request.h"

bool serve_health(struct request *request, UNUSED struct error *err)
{
    return reply_text(request, MHD_HTTP_OK, "ok\n");
}

bool serve_ready(struct request *request, struct error *err)
{
    if (store_probe(request_store(request), err))
        return reply_text(request, MHD_HTTP_OK, "ok\n");
    request->status = MHD_HTTP_SERVICE_UNAVAILABLE;
    return false;
}

bool serve_ca(struct request *request, struct error *err)
{
    AUTO(buf_drop) struct buf pem = { 0 };

    if (!net_ca_pem(request->api->net, &pem))
        return fail(err, ERR_NOT_FOUND,
                    "this server has a configured certificate (tls.cert), and no CA of its own");
    return reply_buf(request, MHD_HTTP_OK, "application/x-pem-file", &pem);
}
