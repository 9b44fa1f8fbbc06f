// Messages between ranks, as files in the folder STAND_IN_MAIL. A sender never waits.
#include "stand_in.h"

#include <limits.h>

static void path_of(char *path, Address to, const char *suffix) {
    const char *folder = getenv("STAND_IN_MAIL");
    if (!folder) fputs("stand-in: ranks can meet only if STAND_IN_MAIL names a folder\n", stderr), abort();
    snprintf(path, PATH_MAX, "%s/%016lx-%c%d-%d-%d%s", folder, to.comm, to.channel, to.number, to.from, to.to, suffix);
}

void post(Address address, const void *bytes, size_t size) {
    char draft[PATH_MAX], path[PATH_MAX];
    path_of(draft, address, ".draft");
    path_of(path, address, "");
    FILE *file = fopen(draft, "we");
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file) || rename(draft, path)) perror(draft), abort();
}

int collect(Address address, void *bytes, size_t size) {
    char path[PATH_MAX];
    path_of(path, address, "");
    FILE *file = fopen(path, "re");
    if (!file) return NOT_READY;
    bool fits = fread(bytes, 1, size, file) == size && fgetc(file) == EOF;
    fclose(file), unlink(path);
    return fits ? OK : INVALID_USAGE;
}
