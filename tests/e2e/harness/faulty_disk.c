/* Preloaded into the server, this fails or slows chosen system calls on files in its data folder.
 * disk.py sets the orders in a file that both map. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

struct orders {
    _Atomic int32_t countdown; /* matching calls until the fault; 0 for none */
    _Atomic int32_t hits;
    int32_t error;      /* an errno, or 0 for SIGKILL */
    int32_t lasting;    /* after the first hit, everything that writes fails */
    int32_t filesystem; /* what statfs reports, unless it is 0 */
    int32_t hurry;      /* waits of many minutes, such as the scrub's, end after a moment */
    _Atomic int32_t sync_ms, write_ms; /* how long each sync, and each other change, takes */
    _Atomic int32_t unlink_ms;         /* unless it is 0, this replaces write_ms for an unlink */
    _Atomic int32_t read_ms;
    _Atomic int32_t delayed; /* how many calls are being delayed */
    char call[20];
};

static struct orders *orders;
static const char *folder;

__attribute__((constructor)) static void attach(void)
{
    const char *path = getenv("FAULTY_DISK_ORDERS");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;

    folder = getenv("FAULTY_DISK_FOLDER");
    orders = mmap(NULL, sizeof *orders, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (fd < 0 || !folder || orders == MAP_FAILED)
        abort();
    close(fd);
}

static bool is_in_folder(int fd)
{
    char link[32], path[512] = "";

    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, strlen(folder)) == 0;
}

/* In steps, so that lowering the delay also frees the calls that are waiting. */
static void delay(const char *call, int fd)
{
    _Atomic int32_t *duration = strstr(call, "sync") ? &orders->sync_ms : &orders->write_ms;

    if (orders->unlink_ms && strcmp(call, "unlink") == 0)
        duration = &orders->unlink_ms;
    if (strcmp(call, "read") == 0)
        duration = &orders->read_ms;
    if (!*duration || !is_in_folder(fd))
        return;
    orders->delayed++;
    for (int waited = 0; waited < *duration; waited += 5)
        usleep(5000);
    orders->delayed--;
}

static bool fails(const char *call, int fd, bool writes)
{
    if (orders && (writes || strcmp(call, "read") == 0))
        delay(call, fd);
    if (!orders || orders->countdown + orders->hits == 0 || !is_in_folder(fd))
        return false;

    bool due = orders->countdown > 0 && strcmp(call, orders->call) == 0 && --orders->countdown == 0;
    if (!due && !(orders->hits && orders->lasting && writes))
        return false;
    orders->hits++;
    if (!orders->error)
        kill(getpid(), SIGKILL);
    errno = orders->error;
    return true;
}

#define REAL(symbol) ((__typeof__(&faulty_##symbol))dlsym(RTLD_NEXT, #symbol))

/* Under a name of its own, since the C library's headers rename and wrap these. */
#define HOOK(type, symbol, call, writes, arguments, ...)              \
    type faulty_##symbol(int fd, ##__VA_ARGS__) __asm__(#symbol);     \
    type faulty_##symbol(int fd, ##__VA_ARGS__)                       \
    {                                                                 \
        /* NOLINTNEXTLINE(bugprone-macro-parentheses) */              \
        return fails(call, fd, writes) ? -1 : REAL(symbol) arguments; \
    }

/* clang-format off */
HOOK(ssize_t, pread64, "read", false, (fd, p, n, at), void *p, size_t n, off_t at)
HOOK(ssize_t, pwrite, "write", true, (fd, p, n, at), const void *p, size_t n, off_t at)
HOOK(ssize_t, pwrite64, "write", true, (fd, p, n, at), const void *p, size_t n, off_t at)
HOOK(ssize_t, writev, "write", true, (fd, parts, n), const struct iovec *parts, int n)
HOOK(int, fsync, "fsync", true, (fd))
HOOK(int, fdatasync, "fdatasync", true, (fd))
HOOK(int, sync_file_range, "sync_range", true, (fd, at, n, how), off_t at, off_t n, unsigned how)
HOOK(int, fallocate64, "allocate", true, (fd, mode, at, n), int mode, off_t at, off_t n)
HOOK(int, ftruncate64, "truncate", true, (fd, n), off_t n)
HOOK(int, mkdirat, "mkdir", true, (fd, path, mode), const char *path, mode_t mode)
HOOK(int, unlinkat, "unlink", true, (fd, path, flags), const char *path, int flags)
HOOK(int, renameat, "rename", true, (fd, old, at, new), const char *old, int at, const char *new)
/* clang-format on */

int faulty_openat64(int fd, const char *path, int flags, ...) __asm__("openat64");
int faulty_openat64(int fd, const char *path, int flags, ...)
{
    va_list rest;

    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails("open", fd, flags & O_CREAT) ? -1 : REAL(openat64)(fd, path, flags, mode);
}

ssize_t faulty_sendfile64(int out, int fd, off_t *at, size_t n) __asm__("sendfile64");
ssize_t faulty_sendfile64(int out, int fd, off_t *at, size_t n)
{
    delay("read", fd);
    return REAL(sendfile64)(out, fd, at, n);
}

int faulty_statfs64(const char *path, struct statfs *out) __asm__("statfs64");
int faulty_statfs64(const char *path, struct statfs *out)
{
    int result = REAL(statfs64)(path, out);

    if (orders && orders->filesystem)
        out->f_type = orders->filesystem;
    return result;
}

int faulty_pthread_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
                                  const struct timespec *until) __asm__("pthread_cond_clockwait");
int faulty_pthread_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
                                  const struct timespec *until)
{
    struct timespec soon;

    clock_gettime(clock, &soon);
    soon.tv_sec++;
    if (orders && orders->hurry && until->tv_sec - soon.tv_sec > 300)
        until = &soon;
    return REAL(pthread_cond_clockwait)(cond, mutex, clock, until);
}
