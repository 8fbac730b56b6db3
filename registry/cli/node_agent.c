#include "registry/cli/node_agent.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "common/encoding.h"
#include "common/file.h"
#include "common/log.h"
#include "registry/cli/node_status.h"
#include "registry/node/kubernetes.h"
#include "registry/node/restart.h"

#define CHECK_INTERVAL (2 * SECOND)
#define REQUEST_TIMEOUT (2 * SECOND)
#define UNREACHABLE_LIMIT (5 * SECOND)
#define REFRESH_INTERVAL (10 * SECOND)
#define RECOVERY_MAX_WAIT MINUTE
#define LEASE_INTERVAL MINUTE
#define REPORT_INTERVAL (30 * SECOND)

/* Probing containerd adds a line to its log, and the answer changes only when it restarts. */
#define ASK_INTERVAL_CURRENT (10 * MINUTE)
#define ASK_INTERVAL_STALE (20 * SECOND)

struct node_agent {
    const struct agent_options *options;
    const struct runtime *runtime;
    struct node_status *status;
    struct node_report report;
    int64_t report_at;    /* when the server is next told of it */
    struct strings notes; /* of the last plan, which have been logged */

    struct node_job *job; /* with the server's last answers, if it has given any */
    int64_t refresh_at, answered_at, routes_good_until;
    bool is_unreachable; /* the last request for /healthz failed */
    struct error server_error;

    enum running running;
    struct error running_detail;
    struct file_stamp start_stamp;
    int64_t ask_at;

    bool has_unread_change;       /* for a runtime that cannot be asked */
    bool has_unverifiable_change; /* for one that can, but not about this */
    const char *lease;            /* the one that we hold, or NULL */
    int64_t renew_at;
    struct error restart_error; /* once set, there is no further restart */
    bool is_rolled_back;        /* the files were undone after a restart, and stay so */
};

static void node_agent_drop(struct node_agent *agent)
{
    node_status_drop(&agent->status);
    node_job_drop(&agent->job);
    strings_drop(&agent->notes);
}

/* A change of `reason` is logged. The detail may vary from one check to the next. */
PRINTF(4, 5)
static void set_report(struct node_agent *agent, bool uses_cache, const char *reason,
                       const char *fmt, ...)
{
    struct node_report *report = &agent->report;
    va_list args;

    va_start(args, fmt);
    vsnprintf(report->detail.text, sizeof report->detail.text, fmt, args);
    va_end(args);
    make_printable(report->detail.text);
    if (!text_equal(reason, report->reason)) {
        log_event(uses_cache ? LOG_INFO : LOG_WARN,
                  uses_cache ? "the node uses the cache" : "the node does not use the cache",
                  LOG_STR("reason", reason), LOG_STR("detail", report->detail.text));
        agent->report_at = 0;
    }
    report->uses_cache = uses_cache;
    report->reason = reason;
    node_status_set(agent->status, report);
}

/* For the server's status page. A server that is older than this agent refuses the report. */
static void send_report(struct node_agent *agent)
{
    const struct node_report *report = &agent->report;
    struct error err;

    if (agent->is_unreachable || !agent->job->info || clock_ms() < agent->report_at)
        return;
    agent->report_at = clock_ms() + REPORT_INTERVAL;

    AUTO(drop_str) char *name = kubernetes_node_name();
    json_auto_t *body = json_pack("{so ss sb ss so}", "name", json_text(name), "runtime",
                                  report->runtime, "uses_cache", report->uses_cache, "reason",
                                  report->reason, "detail", json_text(report->detail.text));
    json_auto_t *reply = client_call(&agent->job->client, "/api/v1/nodes", body, &err);

    if (!reply)
        log_event(LOG_DEBUG, "cannot report to the server", LOG_ERR(&err));
}

/* Fetches the server's settings. On failure the previous ones are kept. */
static bool refresh(struct node_agent *agent)
{
    AUTO(node_job_drop)
    struct node_job *job = node_job_new(&agent->options->node, &agent->server_error);

    agent->refresh_at = clock_ms() + REFRESH_INTERVAL;
    if (!job)
        return false;
    job->client.timeout = REQUEST_TIMEOUT;
    if (!node_job_ask_server(job, &agent->server_error)) {
        log_event(LOG_WARN, "cannot get the server's settings", LOG_ERR(&agent->server_error));
        return false;
    }
    node_job_drop(&agent->job);
    agent->job = TAKE(job);
    return true;
}

/* Connects as the node would, so a certificate that the node would reject counts as a failure. */
static void check_server(struct node_agent *agent)
{
    const struct node_job *job = agent->job;
    struct tls_check check = { .origin = &job->address,
                               .ca = job->mirror.ca,
                               .skip_verify = !job->mirror.url,
                               .timeout = REQUEST_TIMEOUT };
    bool was_unreachable = agent->is_unreachable;
    enum http_fault fault;
    struct error err;

    agent->is_unreachable = !trust_try(check, &fault, &err);
    if (!agent->is_unreachable)
        agent->answered_at = clock_ms();

    /* A server that has just come back may have other upstreams, or another CA. */
    bool is_due = clock_ms() >= agent->refresh_at || was_unreachable != agent->is_unreachable;
    if (agent->is_unreachable && !http_fault_is_certificate(fault))
        agent->server_error = err;
    else if (is_due && refresh(agent))
        agent->answered_at = clock_ms();
}

/* Makes the changes that were not refused, and logs them. Sets `*is_changed` if there were any. */
static bool apply(struct node_agent *agent, struct setup *setup, bool *is_changed,
                  struct error *err)
{
    if (!setup_apply(setup, err))
        return false;
    for (size_t i = 0; i < setup->count; i++) {
        const struct file_change *change = setup->changes[i];

        if (!change_is_needed(change))
            continue;
        log_event(LOG_INFO, change_action(change), LOG_STR("path", change->path),
                  LOG_STR("backup", change->backup));
        agent->has_unread_change |= change->needs_restart;
        agent->has_unverifiable_change |= change->is_unverifiable;
        if (change->is_unverifiable && !agent->options->restarts)
            log_event(LOG_INFO, "the change takes effect at the runtime's next restart",
                      LOG_STR("path", change->path));
        *is_changed = true;
    }
    return true;
}

static bool check_refusals(const struct setup *setup, struct error *err)
{
    for (size_t i = 0; i < setup->count; i++)
        if (setup->changes[i]->refusal)
            return fail(err, ERR_MISCONFIGURED, "cannot safely change %s: %s",
                        setup->changes[i]->path, setup->changes[i]->refusal);
    return true;
}

static bool write_files(struct node_agent *agent, struct error *err)
{
    AUTO(drop_fd) UNUSED int lock = root_lock(agent->job->root);
    AUTO(setup_drop) struct setup setup = { .repairs = true };
    bool is_changed = false;

    if (!node_job_plan(agent->job, &setup, err) || !check_refusals(&setup, err) ||
        !apply(agent, &setup, &is_changed, err))
        return false;
    for (size_t i = 0; i < setup.notes.count; i++)
        if (!strings_contain(&agent->notes, setup.notes.items[i]))
            log_event(LOG_INFO, "note", LOG_STR("text", setup.notes.items[i]));
    strings_drop(&agent->notes);
    agent->notes = setup.notes;
    setup.notes = (struct strings){ 0 };
    if (is_changed) {
        agent->report.repairs++;
        agent->ask_at = 0;
    }
    return true;
}

/* Removes everything that we wrote, or only the mirror if `is_undo` is false. */
static bool remove_files(struct node_agent *agent, bool is_undo, struct error *err)
{
    AUTO(drop_fd) UNUSED int lock = root_lock(agent->job->root);
    AUTO(setup_drop) struct setup setup = { .root = agent->job->root };
    bool is_changed = false;

    if (is_undo)
        node_job_plan_undo(agent->job, &setup);
    else
        agent->runtime->suspend(&setup);
    return apply(agent, &setup, &is_changed, err) && check_refusals(&setup, err);
}

static bool check_routes(struct node_agent *agent, struct error *err)
{
    if (clock_ms() < agent->routes_good_until)
        return true;
    if (!node_job_check_routes(agent->job, err))
        return false;
    agent->routes_good_until = clock_ms() + REFRESH_INTERVAL;
    return true;
}

static void ask_runtime(struct node_agent *agent)
{
    const char *start_file = agent->runtime->start_file;
    struct error ignored;
    AUTO(drop_str)
    char *real = start_file ? root_resolve(agent->job->root, start_file, &ignored) : NULL;
    bool has_started = real && file_changed(real, &agent->start_stamp);

    if (!has_started && clock_ms() < agent->ask_at)
        return;
    agent->running = node_job_ask_runtime(agent->job, &agent->running_detail);
    agent->ask_at = clock_ms() + (agent->running == RUNNING_CURRENT ? ASK_INTERVAL_CURRENT
                                  : agent->running == RUNNING_STALE ? ASK_INTERVAL_STALE
                                                                    : 0);
}

static bool take_lease(struct node_agent *agent, struct error *err)
{
    const struct strings *leases = &agent->options->leases;

    for (size_t i = 0; i < leases->count && !agent->lease; i++)
        if (kubernetes_update_lease(leases->items[i], true, err))
            agent->lease = leases->items[i];
    return agent->lease || !leases->count;
}

/* After a failed restart the lease is kept, so that no other node tries the same. */
static void renew_or_release_lease(struct node_agent *agent)
{
    bool keeps = agent->restart_error.kind;
    struct error err;

    if (!agent->lease || (keeps && clock_ms() < agent->renew_at))
        return;
    agent->renew_at = clock_ms() + LEASE_INTERVAL;
    if (!kubernetes_update_lease(agent->lease, keeps, &err))
        log_event(LOG_WARN, "cannot update the lease", LOG_ERR(&err));
    else if (!keeps)
        agent->lease = NULL;
}

static bool is_down(const struct node_agent *agent)
{
    return agent->running == RUNNING_STOPPED || agent->running == RUNNING_WITHOUT_CRI ||
           agent->running == RUNNING_CRI_FAILED;
}

/* Updates `running`. If the command fails, it has already waited for the runtime. */
static bool restart_and_wait(struct node_agent *agent, struct error *err)
{
    bool could_ask = agent->running != RUNNING_UNKNOWN;

    log_event(LOG_INFO, "restarting the runtime", LOG_STR("command", agent->runtime->restart));
    agent->report.restarts++;

    bool ok = runtime_restart(agent->runtime, agent->job->root, err);
    for (int64_t deadline = clock_ms() + RECOVERY_MAX_WAIT;; sleep(1)) {
        agent->ask_at = 0;
        ask_runtime(agent);
        if (!ok || agent->running == RUNNING_CURRENT || !could_ask)
            return ok;
        if (clock_ms() > deadline)
            return fail(err, ERR_TIMEOUT, "a minute after the restart, %s",
                        error_message(&agent->running_detail).text);
    }
}

static void restart(struct node_agent *agent)
{
    struct error failure, err;

    set_report(agent, false, "restarting", "%s is being restarted", agent->runtime->name);
    send_report(agent);
    agent->has_unverifiable_change = false;
    if (restart_and_wait(agent, &failure)) {
        agent->has_unread_change = false;
        return;
    }
    agent->restart_error = failure;
    if (!is_down(agent))
        return;

    /* A node that runs pods without the cache is better than one that runs none. */
    agent->is_rolled_back = true;
    error_prefix(&agent->restart_error, "%s did not come back, so the changes were undone",
                 agent->runtime->name);
    if (!remove_files(agent, true, &err))
        log_event(LOG_ERROR, "cannot undo", LOG_ERR(&err));
    if (!runtime_restart(agent->runtime, agent->job->root, &err))
        log_event(LOG_ERROR, "cannot restart the runtime", LOG_ERR(&err));
}

static bool needs_restart(const struct node_agent *agent)
{
    bool is_unread = agent->has_unverifiable_change ||
                     (!agent->runtime->ask && agent->runtime->restart && agent->has_unread_change);

    return agent->running == RUNNING_STALE || (agent->options->restarts && is_unread);
}

static void check_runtime(struct node_agent *agent)
{
    const char *name = agent->runtime->name;
    struct error err;

    ask_runtime(agent);
    if (needs_restart(agent) && agent->options->restarts && !agent->restart_error.kind) {
        if (!take_lease(agent, &err)) {
            set_report(agent, false, "restart_waiting", "%s waits for its turn to restart: %s",
                       name, error_message(&err).text);
            return;
        }
        restart(agent);
    }

    struct error_message message = error_message(&agent->running_detail);
    const char *detail = message.text;

    /* Someone has restarted it by hand. */
    if (agent->running == RUNNING_CURRENT)
        agent->restart_error = (struct error){ 0 };

    if (agent->restart_error.kind)
        set_report(agent, false, "restart_failed", "%s", error_message(&agent->restart_error).text);
    else if (agent->running == RUNNING_STALE)
        set_report(agent, false, "restart_needed", "%s; run `%s`", detail, agent->runtime->restart);
    else if (is_down(agent))
        set_report(agent, false, "runtime_down", "%s", detail);
    else if (agent->running == RUNNING_UNKNOWN)
        set_report(
            agent, true, "unverified",
            "the files are right, but the running %s cannot be asked whether it has read them%s%s",
            name, *detail ? ": " : "", detail);
    else
        set_report(agent, true, "ok", "%s pulls through %s", name, agent->job->origin);
}

static void check_node(struct node_agent *agent)
{
    struct error err;

    if (agent->is_rolled_back)
        return;
    check_server(agent);

    const struct node_job *job = agent->job;
    bool is_dead = agent->is_unreachable && clock_ms() - agent->answered_at >= UNREACHABLE_LIMIT;
    bool suspends = is_dead && agent->runtime->suspend;

    if (suspends ? !remove_files(agent, false, &err) : job->mirror.url && !write_files(agent, &err))
        set_report(agent, false, "files_wrong", "%s", error_message(&err).text);
    else if (is_dead)
        set_report(agent, false, "cache_down", "the cache does not answer%s: %s",
                   suspends ? ", so the mirror is taken out until it does" : "",
                   error_message(&agent->server_error).text);
    else if (!job->mirror.url)
        set_report(agent, false, "no_settings", "the server's settings are not known yet: %s",
                   error_message(&agent->server_error).text);
    else if (!check_routes(agent, &err))
        set_report(agent, false, "files_wrong", "%s", error_message(&err).text);
    else
        check_runtime(agent);
}

/* A pod also ends for an upgrade or a reboot, and then the node should go on using the cache. */
static int finish(struct node_agent *agent)
{
    const char *daemonset = agent->options->daemonset;
    bool is_deleted = false;
    struct error err;

    if (daemonset && !kubernetes_check_daemonset(daemonset, &is_deleted, &err))
        log_event(LOG_WARN, "cannot tell whether the DaemonSet is deleted", LOG_ERR(&err));
    log_event(LOG_INFO, "stopping", LOG_STR("files", is_deleted ? "undone" : "kept"));
    if (!is_deleted || remove_files(agent, true, &err))
        return EXIT_DONE;
    log_event(LOG_ERROR, "cannot undo", LOG_ERR(&err));
    return EXIT_FAILED;
}

static bool check_names(const struct agent_options *options, struct error *err)
{
    bool ok = !options->daemonset || kubernetes_is_name(options->daemonset);

    for (size_t i = 0; i < options->leases.count; i++)
        ok = ok && kubernetes_is_name(options->leases.items[i]);
    return ok ||
           fail(
               err, ERR_INVALID,
               "--daemonset and --restart-lease take the name of an object in the pod's namespace");
}

int node_agent_run(const struct agent_options *options, struct node_job *job)
{
    AUTO(node_agent_drop)
    struct node_agent agent = {
        .options = options,
        .runtime = job->runtime,
        .job = job,
        .answered_at = clock_ms(),
        .report = { job->runtime->name, "starting", .detail.text = "the agent is starting" },
    };
    const struct timespec interval = { .tv_sec = CHECK_INTERVAL / SECOND };
    struct error err;
    sigset_t signals;

    /* Block the signals before any thread starts, so that only the wait below receives them. */
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);

    if (!check_names(options, &err) ||
        (options->listen &&
         !(agent.status = node_status_open(options->listen, &agent.report, &err))))
        return report(err.kind == ERR_INVALID ? EXIT_USAGE : EXIT_FAILED, &err);
    do {
        check_node(&agent);
        send_report(&agent);
        renew_or_release_lease(&agent);
    } while (sigtimedwait(&signals, NULL, &interval) < 0);
    return finish(&agent);
}
