#include "registry/net/net.h"

#include <signal.h>
#include <stdlib.h>

#include "registry/net/acceptor.h"
#include "registry/net/service.h"

struct net {
    struct config *config;
    struct listener listener;
    struct conns conns;
    struct identity *identity;
    struct acceptor *acceptor;
};

struct net *net_open(struct config *config, struct error *err)
{
    AUTO(net_drop) struct net *net = xalloc(sizeof *net);

    /* OpenSSL and sendfile have no way to ask for MSG_NOSIGNAL. */
    signal(SIGPIPE, SIG_IGN);
    net->config = config_ref(config);
    conns_init(&net->conns, &config->limits);
    if (!listener_open(&net->listener, config->listen_host, config->listen_port, err))
        return NULL;
    net->identity = identity_open(config, err);
    return net->identity ? TAKE(net) : NULL;
}

bool net_start(struct net *net, struct net_handler handler, struct error *err)
{
    net->conns.handler = handler;
    net->conns.workers = workers_start(service_resume, err);
    if (!net->conns.workers)
        return false;
    net->acceptor = acceptor_start(&net->listener, &net->conns, net->identity, err);
    return net->acceptor != NULL;
}

static void stop_accepting(struct net *net)
{
    acceptor_drop(&net->acceptor);
    listener_drop(&net->listener);
}

unsigned net_drain(struct net *net)
{
    stop_accepting(net);
    return conns_drain(&net->conns);
}

void net_stop(struct net *net)
{
    stop_accepting(net);
    conns_close_all(&net->conns);
    workers_drop(&net->conns.workers);
}

void net_drop(struct net **net)
{
    struct net *dropped = TAKE(*net);

    if (!dropped)
        return;
    net_stop(dropped);
    identity_drop(&dropped->identity);
    config_drop(&dropped->config);
    free(dropped);
}

uint16_t net_port(const struct net *net)
{
    return net->listener.port;
}

unsigned net_connection_count(struct net *net)
{
    return conns_count(&net->conns);
}

unsigned net_connection_limit(const struct net *net)
{
    return net->conns.limit;
}

const char *net_ca_path(const struct net *net)
{
    return identity_ca_path(net->identity);
}

bool net_ca_pem(struct net *net, struct buf *out)
{
    return identity_ca_pem(net->identity, out);
}

int64_t net_certificate_expiry(struct net *net)
{
    return identity_expiry(net->identity);
}

void net_certificate_names(struct net *net, struct strings *out)
{
    identity_certificate_names(net->identity, out);
}

bool net_is_own_name(struct net *net, const char *name)
{
    return identity_has_name(net->identity, name);
}
