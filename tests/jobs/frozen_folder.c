/* For LD_PRELOAD: while the file $FROZEN_WHILE exists, calls on anything under $FROZEN_FOLDER do not return. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

ssize_t readlink(const char *, char *, size_t);
int access(const char *, int), usleep(unsigned);

static void on_path(const char *path) {
    const char *folder = getenv("FROZEN_FOLDER");
    if (path && strncmp(path, folder, strlen(folder)) == 0)
        while (access(getenv("FROZEN_WHILE"), 0) == 0) usleep(10000);
}

static void on_file(int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0) on_path(path);
}

/* None of these has more than four arguments, and each fits a register. */
#define FREEZE(name, hold, first)                                                         \
    long name(first a, long b, long c, long d) {                                          \
        hold(a);                                                                          \
        return ((long (*)(first, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d); \
    }

FREEZE(open64, on_path, const char *)
FREEZE(mkdir, on_path, const char *)
FREEZE(opendir, on_path, const char *)
FREEZE(pread64, on_file, int)
FREEZE(pwrite64, on_file, int)
FREEZE(fdatasync, on_file, int)
FREEZE(close, on_file, int)
