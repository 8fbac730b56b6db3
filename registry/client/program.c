#include "registry/client/program.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/text.h"

#define EXIT_CHECK_INTERVAL 5

static bool open_pipe(int *reader, int *writer)
{
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;
    *reader = ends[0];
    *writer = ends[1];
    return true;
}

/* The child gets a process group of its own, and none of our descriptors or signal settings. */
static int spawn(const char *const argv[], int input, int output, pid_t *pid)
{
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none, all;

    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

    int code = posix_spawnp(pid, argv[0], &actions, &attributes, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return code;
}

/* Reads what has been written so far, and closes `*fd` at the end. */
static void drain(int *fd, size_t limit, struct buf *output)
{
    char piece[4 * KIB];
    ssize_t count = -1;

    while (*fd >= 0 && output->length <= limit && (count = read(*fd, piece, sizeof piece)) > 0)
        buf_add(output, piece, (size_t)count);
    explicit_bzero(piece, sizeof piece);
    if (count == 0)
        drop_fd(fd);
}

/* Leaves the child unreaped, so that its id cannot pass to another process before the kill. */
static bool has_exited(pid_t pid)
{
    siginfo_t info = { 0 };

    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) < 0 || info.si_pid != 0;
}

/* Waits for the exit and not for the end of the output, which a daemon may have inherited. */
static bool collect(const char *name, pid_t pid, int *fd, size_t limit, struct deadline deadline,
                    struct buf *output, struct error *err)
{
    for (;;) {
        bool exited = has_exited(pid);

        drain(fd, limit, output);
        if (output->length > limit)
            return fail(err, ERR_UPSTREAM, "%s wrote more than %s", name, human_size(limit).text);
        if (exited)
            return true;
        if (!deadline_check(deadline, name, err))
            return false;
        poll(&(struct pollfd){ .fd = *fd, .events = POLLIN }, 1, EXIT_CHECK_INTERVAL);
    }
}

bool program_run(const char *const argv[], const char *input, size_t limit,
                 struct deadline deadline, struct buf *output, int *status, struct error *err)
{
    AUTO(drop_fd) int its_input = -1, our_input = -1, its_output = -1, our_output = -1;
    pid_t pid;
    int how = 0;

    if (!open_pipe(&its_input, &our_input) || !open_pipe(&our_output, &its_output) ||
        fcntl(our_output, F_SETFL, O_NONBLOCK) < 0 || write(our_input, input, strlen(input)) < 0)
        return fail_errno(err, "preparing to run %s", argv[0]);
    drop_fd(&our_input);

    errno = spawn(argv, its_input, its_output, &pid);
    if (errno) {
        error_set_errno(err, "cannot run %s", argv[0]);
        err->kind = ERR_MISCONFIGURED;
        return false;
    }
    drop_fd(&its_output);
    buf_add_str(output, "");

    bool finished = collect(argv[0], pid, &our_output, limit, deadline, output, err);
    if (!finished)
        kill(-pid, SIGKILL);
    while (waitpid(pid, &how, 0) < 0 && errno == EINTR)
        continue;
    *status = WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
    return finished;
}
