#include "registry/node/restart.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"

#define COMMAND_TIMEOUT (3 * MINUTE)
#define POLL_INTERVAL_US 50000
#define EXIT_NO_CHROOT 125
#define EXIT_NOT_FOUND 127

/* This runs between fork and exec, so it may call only async-signal-safe functions. */
static _Noreturn void run_command(const char *root, const char *command)
{
    /* Without the second variable, systemctl does nothing in a chroot, and reports success. */
    static const char *const environment[] = {
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "SYSTEMD_IGNORE_CHROOT=1", NULL
    };
    sigset_t none;

    setpgid(0, 0);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    if ((strcmp(root, "/") != 0 && chroot(root) < 0) || chdir("/") < 0)
        _exit(EXIT_NO_CHROOT);
    execle("/bin/sh", "sh", "-c", command, NULL, environment);
    _exit(EXIT_NOT_FOUND);
}

bool runtime_restart(const struct runtime *runtime, const char *root, struct error *err)
{
    int64_t deadline = clock_ms() + COMMAND_TIMEOUT;
    int status = 0;
    pid_t child = fork();

    if (child == 0)
        run_command(root, runtime->restart);
    if (child < 0)
        return fail_errno(err, "running `%s`", runtime->restart);
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (clock_ms() > deadline)
            kill(-child, SIGKILL);
        usleep(POLL_INTERVAL_US);
    }
    if (!WIFEXITED(status))
        return fail(err, ERR_TIMEOUT, "`%s` was killed, or did not end within 3 minutes",
                    runtime->restart);
    if (WEXITSTATUS(status) == EXIT_NO_CHROOT)
        return fail(err, ERR_DENIED, "entering %s takes root with the capability SYS_CHROOT", root);
    if (WEXITSTATUS(status) == EXIT_NOT_FOUND)
        return fail(
            err, ERR_NOT_FOUND,
            "%s has no /bin/sh or no systemctl" FIX "it must be the node's whole filesystem", root);
    return WEXITSTATUS(status) == 0 ||
           fail(err, ERR_IO, "`%s` exited with %d", runtime->restart, WEXITSTATUS(status));
}
