#include <malloc.h>
#include <signal.h>
#include <string.h>

#include "common/log.h"
#include "common/oci/storage_folder.h"
#include "registry/api/api.h"
#include "registry/cli/command.h"
#include "registry/cli/notify.h"
#include "registry/images/completion.h"
#include "registry/images/image_task.h"

static void apply_logging(const struct config *config)
{
    log_configure(config->log_format, config->log_level);
    for (size_t i = 0; i < config->warnings.count; i++)
        log_printf(LOG_WARN, "%s", config->warnings.items[i]);
}

/* glibc would keep an arena for every few threads, and buffers that a burst of clients has freed.
 */
static void keep_memory_small(void)
{
    mallopt(M_ARENA_MAX, 4);
    mallopt(M_MMAP_THRESHOLD, 128 * KIB);
}

static void point_out_old_images(const char *data_dir)
{
    AUTO(drop_str) char *folder = storage_folder_find(data_dir);

    if (folder)
        log_printf(LOG_WARN,
                   "%s holds the images of a registry:2, which are served only once they are "
                   "imported; run stowage import %s, and delete the old folder when you no longer "
                   "need it",
                   folder, data_dir);
}

static void announce(const struct config *config, const struct net *net)
{
    const char *host = config->listen_host ? config->listen_host : "";
    AUTO(drop_str)
    char *address = xformat(strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, net_port(net));
    bool anywhere = !*host || text_equal(host, "0.0.0.0") || text_equal(host, "::");
    AUTO(drop_str)
    char *local = anywhere ? xformat("127.0.0.1:%u", net_port(net)) : xstrdup(address);

    log_event(LOG_INFO, "listening", LOG_STR("address", address),
              LOG_STR("schemes", config->tls.required ? "https" : "http,https"),
              LOG_STR("version", STOWAGE_VERSION));
    log_event(LOG_INFO, "data folder", LOG_STR("path", config->data_dir));
    point_out_old_images(config->data_dir);
    if (net_ca_path(net))
        log_event(LOG_INFO, "certificate authority", LOG_STR("path", net_ca_path(net)));
    if (config_find_upstream(config, DOCKER_HUB))
        log_printf(LOG_INFO, "try it: docker pull %s/docker.io/library/alpine", local);
    log_printf(LOG_INFO,
               "set up a node: sudo stowage node-config containerd --write / --server %s://%s",
               config->tls.required ? "https" : "http", local);
}

/* Names a changed setting that a reload cannot apply. */
static const char *needs_restart(const struct config *running, const struct config *next)
{
    const struct config_limits *a = &running->limits, *b = &next->limits;

    if (!text_equal(running->listen_host, next->listen_host) ||
        running->listen_port != next->listen_port)
        return "listen";
    if (!text_equal(running->data_dir, next->data_dir))
        return "data_dir";
    if (!running->peers.members.count != !next->peers.members.count)
        return "peers";
    if (running->max_size != next->max_size)
        return "max_size";
    if (!text_equal(running->tls.cert, next->tls.cert) ||
        !text_equal(running->tls.key, next->tls.key) ||
        !text_equal(running->tls.ca_cert, next->tls.ca_cert) ||
        !text_equal(running->tls.ca_key, next->tls.ca_key) ||
        !strings_equal(&running->tls.client_cas, &next->tls.client_cas) ||
        !strings_equal(&running->tls.names, &next->tls.names))
        return "tls";
    if (a->connections != b->connections || a->header_timeout != b->header_timeout ||
        a->idle_timeout != b->idle_timeout || a->drain_timeout != b->drain_timeout ||
        a->upload_timeout != b->upload_timeout || a->scrub_rate != b->scrub_rate)
        return "limits";
    if (!config_s3_equal(&running->s3, &next->s3))
        return "s3";
    return NULL;
}

static const struct image_task_kind *const task_kinds[] = { &preload_task, &pod_task,
                                                            &retention_task };

struct image_tasks {
    struct image_task *each[LENGTH(task_kinds)];
};

static void image_tasks_configure(const struct image_tasks *tasks, struct config *config)
{
    for (size_t i = 0; i < LENGTH(task_kinds); i++)
        image_task_configure(tasks->each[i], config);
}

static void image_tasks_drop(struct image_tasks *tasks)
{
    for (size_t i = 0; i < LENGTH(task_kinds); i++)
        image_task_drop(&tasks->each[i]);
}

static void reload(const struct config_source *source, const struct config *running,
                   struct cache *cache, struct api *api, const struct image_tasks *image_tasks)
{
    struct error err;
    AUTO(config_drop) struct config *config = config_load(source, &err);

    if (!config || (cache_peers(cache) && !peers_reconfigure(cache_peers(cache), config, &err)) ||
        !api_reconfigure(api, config, &err)) {
        log_event(LOG_ERROR, "reload failed; the old config stays", LOG_ERR(&err));
        return;
    }
    cache_reconfigure(cache, config);
    apply_logging(config);
    image_tasks_configure(image_tasks, config);
    if (needs_restart(running, config))
        log_event(LOG_WARN, "a change waits for a restart",
                  LOG_STR("key", needs_restart(running, config)));
    log_event(LOG_INFO, "config reloaded", LOG_STR("path", config->path));
}

static bool serve(const struct config_source *source, struct config *config, struct error *err)
{
    struct store_options options = {
        .path = config->data_dir,
        .max_size = config->max_size,
        .upload_timeout = config->limits.upload_timeout,
        .scrub_rate = config->limits.scrub_rate,
    };
    /* Dropped in the reverse order, each before what it uses. */
    AUTO(store_drop) struct store *store = NULL;
    AUTO(peers_drop) struct peers *peers = NULL;
    AUTO(uploads_drop) struct uploads *uploads = NULL;
    AUTO(convert_queue_drop) struct convert_queue *convert_queue = NULL;
    AUTO(activity_drop) struct activity_log *activity = NULL;
    AUTO(cache_drop) struct cache *cache = NULL; /* waits for the threads that use those four */
    AUTO(completion_drop) struct completion *completion = NULL;
    AUTO(image_tasks_drop) struct image_tasks image_tasks = { 0 };
    AUTO(net_drop) struct net *net = NULL;
    AUTO(api_drop) struct api *api = NULL;
    sigset_t signals;
    int received;

    /* Block the signals before any thread starts, so that only sigwait below receives them. */
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);

    keep_memory_small();
    upstream_global_init();
    if (!(store = store_open(&options, err)) || !(cache = cache_new(store, config, err)))
        return false;
    uploads = uploads_new(cache);
    convert_queue = convert_queue_new(cache);
    activity = activity_new(cache);
    completion = completion_new(cache);
    if (!(net = net_open(config, err)) ||
        (config->peers.members.count && !(peers = peers_new(config, net_port(net), err))))
        return false;
    if (peers)
        cache_join_fleet(cache, peers);
    if (!(api = api_start(config, (struct fleet){ cache, uploads, convert_queue, activity }, net,
                          err)))
        return false;
    for (size_t i = 0; i < LENGTH(task_kinds); i++)
        image_tasks.each[i] = image_task_new(task_kinds[i], cache);
    image_tasks_configure(&image_tasks, config);

    announce(config, net);
    notify_ready();
    while (sigwait(&signals, &received) == 0 && received == SIGHUP) {
        notify_reloading();
        reload(source, config, cache, api, &image_tasks);
        notify_ready();
    }
    notify_stopping();

    /* From here a second signal ends the process at once, which the data folder survives. */
    log_event(LOG_INFO, "draining", LOG_NUM("connections", net_connection_count(net)));
    sigdelset(&signals, SIGHUP);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);

    unsigned cut = net_drain(net);
    images_save_requests(cache);
    cache_stop(cache);
    log_event(LOG_INFO, "stopping", LOG_NUM("connections_cut", cut));
    return true;
}

static int run(const struct command *command, int argc, char **argv)
{
    struct config_source source = { 0 };
    const struct flag flags[] = {
        { "config", "FILE", "settings in YAML (default: $STOWAGE_CONFIG, or none)", &source.path },
        { "listen", "ADDR", "such as :5000 or 127.0.0.1:5000 (default: :5000)", &source.listen },
        { "data-dir", "DIR", "where images, the index and the CA are kept", &source.data_dir },
        { 0 },
    };
    AUTO(config_drop)
    struct config *config = options_load_config(command, flags, &source, argc, argv);
    struct error err;

    apply_logging(config);
    if (serve(&source, config, &err))
        return EXIT_DONE;
    log_event(LOG_ERROR, "cannot start", LOG_ERR(&err));
    return EXIT_FAILED;
}

const struct command serve_command = {
    .name = "serve",
    .summary = "run the cache and registry",
    .arguments = "[--config FILE] [--listen ADDR] [--data-dir DIR]",
    .help = "Serves HTTP and TLS on one port. With no config it caches the well-known public\n"
            "registries, lets anyone pull, and lets only this machine push.\n"
            "SIGHUP reloads the config; SIGTERM lets transfers finish, then exits.\n\n"
            "Example: stowage serve --listen :5000 --data-dir /var/lib/stowage",
    .run = run,
};
