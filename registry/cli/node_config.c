/* stowage node-config: prints, writes or removes a node's files, or hands over to the agent. */
#include <stdio.h>
#include <string.h>

#include "registry/cli/node_agent.h"
#include "registry/cli/output.h"

struct node_outcome {
    const struct node_job *job;
    struct setup setup;
    bool is_applied;
    enum running running;
};

static void node_outcome_drop(struct node_outcome *outcome)
{
    setup_drop(&outcome->setup);
}

static bool is_shown(const struct file_change *change)
{
    return change->refusal || change_is_needed(change);
}

static const char *action_of(const struct node_outcome *outcome, const struct file_change *change)
{
    if (change->refusal)
        return "refused";
    return outcome->is_applied ? change_action(change) : "proposed";
}

/* If the running runtime can be asked, its answer overrides what the changed files suggest. */
static const char *restart_command(const struct node_outcome *outcome)
{
    bool is_needed = outcome->running == RUNNING_STALE;

    for (size_t i = 0; i < outcome->setup.count; i++) {
        const struct file_change *change = outcome->setup.changes[i];

        is_needed |= is_shown(change) && change->needs_restart &&
                     (outcome->running != RUNNING_CURRENT || change->is_unverifiable);
    }
    return is_needed ? outcome->job->runtime->restart : NULL;
}

static void print_json(const struct node_outcome *outcome)
{
    const struct node_job *job = outcome->job;
    const struct setup *setup = &outcome->setup;
    json_t *files = json_array(), *notes = json_array();

    for (size_t i = 0; i < setup->count; i++) {
        const struct file_change *change = setup->changes[i];

        if (is_shown(change))
            json_array_append_new(
                files,
                json_pack("{so ss so so so}", "path", json_text(change->path), "action",
                          action_of(outcome, change), "lines", json_text(change->lines), "backup",
                          json_text(change->backup), "reason", json_text(change->refusal)));
    }
    for (size_t i = 0; i < setup->notes.count; i++)
        json_array_append_new(notes, json_text(setup->notes.items[i]));

    json_auto_t *result = json_pack(
        "{ss so so so so so}", "runtime", job->runtime->name, "address", json_text(job->mirror.url),
        "fingerprint", json_text(job->mirror.ca ? job->fingerprint.text : NULL), "files", files,
        "restart", json_text(restart_command(outcome)), "notes", notes);
    print_json_line(result);
}

static void print_change(const struct node_outcome *outcome, const struct file_change *change)
{
    AUTO(drop_str) char *path = make_printable(xstrdup(change->path));

    if (outcome->is_applied)
        printf("%s %s%s%s\n", action_of(outcome, change), path,
               change->backup ? "; the old one is " : "",
               change->backup ? make_printable(strrchr(change->backup, '/') + 1) : "");
    else if (change->lines)
        printf("\n# %s %s\n%s", change->before ? "Add to" : "Create", path, change->lines);
}

/* Explanations are printed as comments, so that a file's text can be pasted whole. */
static void print_text(const struct node_outcome *outcome)
{
    const struct node_job *job = outcome->job;
    const struct setup *setup = &outcome->setup;
    const char *lead = outcome->is_applied ? "" : "# ", *restart = restart_command(outcome);
    bool is_changed = false;

    if (job->mirror.url)
        printf("%s%s pulls through %s, and from the upstream if that fails.\n", lead,
               job->runtime->name, job->origin);
    if (job->mirror.ca)
        printf("%sCA fingerprint (SHA-256): %s\n", lead, job->fingerprint.text);
    for (size_t i = 0; i < setup->count; i++) {
        if (is_shown(setup->changes[i])) {
            print_change(outcome, setup->changes[i]);
            is_changed = true;
        }
    }
    fputs(outcome->is_applied ? "" : "\n", stdout);
    for (size_t i = 0; i < setup->notes.count; i++)
        printf("%sNote: %s.\n", lead, make_printable(setup->notes.items[i]));
    if (restart)
        printf("%sA restart is needed: %s\n", lead, restart);
    else
        printf("%s%s restart is needed.\n", lead, is_changed ? "No" : "Nothing changed, so no");
}

static int report_refusals(const struct setup *setup)
{
    fflush(stdout);
    for (size_t i = 0; i < setup->count; i++) {
        const struct file_change *change = setup->changes[i];

        if (change->refusal)
            fprintf(stderr, "stowage: cannot %s %s: %s\n",
                    setup->is_undo ? "undo" : "merge safely into", make_printable(change->path),
                    make_printable(change->refusal));
    }
    fputs(setup->is_undo ? "stowage: the other files were restored; fix that and run this again\n"
                         : "stowage: nothing was changed; fix that and run this again, or add the "
                           "printed lines by hand\n",
          stderr);
    return EXIT_FAILED;
}

/* An undo skips the files that it cannot change safely, and restores the rest. */
static bool change_files(struct node_outcome *outcome, bool is_undo, struct error *err)
{
    const struct node_job *job = outcome->job;
    AUTO(drop_fd) UNUSED int lock = root_lock(job->root);

    if (is_undo)
        node_job_plan_undo(job, &outcome->setup);
    else if (!node_job_plan(job, &outcome->setup, err))
        return false;
    outcome->is_applied = job->root && (is_undo || !setup_is_refused(&outcome->setup));
    return !outcome->is_applied || setup_apply(&outcome->setup, err) ||
           fail_context(err, "the changes were taken back");
}

static int run_once(struct node_job *job, bool is_undo, bool as_json)
{
    AUTO(node_outcome_drop) struct node_outcome outcome = { .job = job };
    struct error err;

    if ((!is_undo && !node_job_ask_server(job, &err)) || !change_files(&outcome, is_undo, &err)) {
        make_printable(err.cause);
        make_printable(err.fix);
        return report(EXIT_FAILED, &err);
    }
    if (outcome.is_applied && !is_undo) {
        if (!node_job_check_routes(job, &err))
            setup_note(&outcome.setup, "Pulls may still bypass the cache: %s",
                       error_message(&err).text);
        outcome.running = node_job_ask_runtime(job, &err);
    }
    if (outcome.running == RUNNING_STALE)
        setup_note(&outcome.setup, "Until the restart, %s", error_message(&err).text);
    (as_json ? print_json : print_text)(&outcome);
    return finish_output(setup_is_refused(&outcome.setup) ? report_refusals(&outcome.setup)
                                                          : EXIT_DONE);
}

static void agent_options_drop(struct agent_options *options)
{
    strings_drop(&options->node.aliases);
    strings_drop(&options->leases);
}

static int run(const struct command *command, int argc, char **argv)
{
    AUTO(agent_options_drop) struct agent_options agent = { 0 };
    struct node_options *node = &agent.node;
    bool as_json = false, is_undo = false, is_watch = false;
    const struct flag flags[] = {
        { "write", "ROOT", "install the files under ROOT: / on the node itself", &node->root },
        { "undo", .help = "remove what --write wrote; needs no server", .given = &is_undo },
        { "address", "HOST:PORT", "how nodes reach the server (default: as --server)",
          &node->address },
        { "alias", "HOST:PORT", "another address that images are named by; may repeat",
          .list = &node->aliases },
        { "fingerprint", "SHA256", "fail unless the CA has this fingerprint", &node->fingerprint },
        { "parallel-unpack", .help = "containerd 2.2.3 or later: unpack several layers at once",
          .given = &node->parallel_unpack },
        { "json", .help = "print the result as JSON", .given = &as_json },
        CLIENT_FLAGS(&node->client),
        { "watch", .help = "keep running, and keep the files right", .given = &is_watch },
        { "listen", "ADDR", "with --watch: serve /readyz, /healthz and /metrics", &agent.listen },
        { "restart", .help = "with --watch: restart the runtime when it needs that",
          .given = &agent.restarts },
        { "restart-lease", "NAME", "restart only while holding this Lease; may repeat",
          .list = &agent.leases },
        { "daemonset", "NAME", "with --watch: undo on exit if this DaemonSet is deleted",
          &agent.daemonset },
        { 0 },
    };
    int first = options_parse(command, flags, argc, argv);
    struct error err;

    if (first != argc - 1 || !(node->runtime = runtime_named(argv[first])))
        return usage_error(command, "name one runtime: " RUNTIME_NAMES);
    if (node->parallel_unpack && node->runtime != &containerd_runtime)
        return usage_error(command, "--parallel-unpack is only for containerd");
    if ((is_watch || is_undo) && !node->root)
        return usage_error(command, "--watch and --undo need --write ROOT");
    if (is_watch && (is_undo || as_json))
        return usage_error(command, "--watch goes with neither --undo nor --json");
    if (!is_watch && (agent.listen || agent.restarts || agent.daemonset))
        return usage_error(command, "--listen, --restart and --daemonset need --watch");
    if (agent.leases.count && !agent.restarts)
        return usage_error(command, "--restart-lease needs --restart");

    AUTO(node_job_drop) struct node_job *job = node_job_new(node, &err);
    if (!job)
        return report(EXIT_USAGE, &err);
    return is_watch ? node_agent_run(&agent, TAKE(job)) : run_once(job, is_undo, as_json);
}

const struct command node_config_command = {
    .name = "node-config",
    .summary = "make a node's container runtime pull through the server",
    .arguments = "RUNTIME [FLAGS]",
    .help = "Prints, or with --write installs, the mirror settings and the CA for\n" RUNTIME_NAMES
            ".\nIt keeps other settings, backs up what it changes, and changes nothing if it "
            "cannot\nmerge safely. Nodes use HTTPS unless --address starts with "
            "http://.\n" CLIENT_LOGIN_HELP "\n\nExample:\n"
            "  stowage node-config containerd --server cache.lan:5000 --write /\n"
            "  stowage node-config containerd --write / --undo",
    .run = run,
};
