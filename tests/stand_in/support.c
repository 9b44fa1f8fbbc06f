// The clock, the settings, threads and the log.
#include "stand_in.h"

#include <fcntl.h>
#include <stdarg.h>
#include <time.h>

double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

long setting(const char *name, long otherwise) {
    const char *value = getenv(name);
    return value && *value ? atol(value) : otherwise;
}

bool moves_data(void) { return setting("STAND_IN_DATA", 0); }

// FNV-1a.
uint64_t hash_of(const void *bytes, size_t size) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t at = 0; at < size; at++) hash = (hash ^ ((const uint8_t *)bytes)[at]) * 0x100000001b3;
    return hash;
}

void in_background(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument)) abort();
    pthread_detach(thread);
}

// From 0.1 ms, so that a short wait stays short, to 5 ms, so that a long one leaves the cores to other ranks.
void pause_polling(int *polls) { usleep(100 + 10 * (*polls < 490 ? (*polls)++ : *polls)); }

void log_call(const char *function, const char *format, ...) {
    const char *path = getenv("STAND_IN_LOG");
    if (!path) return;
    char members[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(members, sizeof members, format, arguments);
    va_end(arguments);
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) perror(path), abort();
    dprintf(file, "{\"function\":\"%s\",\"device\":%d,\"thread\":%d%s}\n",
            function, current_device(), gettid(), members);
    close(file);
}
