/* The subcommands, and the parsing of their flags. Threads: the main one. */
#pragma once

#include "registry/config/config.h"

enum exit_status { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

struct command {
    const char *name;
    const char *summary;   /* one line, for the list of commands */
    const char *arguments; /* as the usage line shows them */
    const char *help;      /* what it does, and an example */
    int (*run)(const struct command *command, int argc, char **argv);
    const struct batch *batch; /* if `run` is batch_run */
};

extern const struct command serve_command, check_command, health_command, status_command;
extern const struct command import_command, export_command;
extern const struct command warm_command, ls_command, rm_command, pin_command, unpin_command,
    verify_command, move_command, node_config_command, doctor_command;
extern const struct command du_command, prune_command;

/* --name VALUE if `value` or `list` is set, otherwise the switch --name. End with { 0 }. */
struct flag {
    const char *name;
    const char *placeholder;
    const char *help;
    const char **value;
    bool *given;
    struct strings *list; /* for a flag that may repeat */
};

/* Parses argv[1..], and returns the index of the first argument that is not a flag; those are moved
 * to the end. Exits after --help, or with EXIT_USAGE and a message. */
int options_parse(const struct command *command, const struct flag *flags, int argc, char **argv);

/* options_parse for a command that takes only flags, then config_load. Exits if either fails. */
struct config *options_load_config(const struct command *command, const struct flag *flags,
                                   const struct config_source *source, int argc, char **argv);

/* Both print "stowage: ..." on standard error, and return the exit status. */
int usage_error(const struct command *command, const char *fmt, ...) PRINTF(2, 3);
int report(int status, const struct error *err);
