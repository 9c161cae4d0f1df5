#include "host/sysfs.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int open_formatted(int flags, const char *format, va_list arguments)
{
    char path[PATH_MAX];

    if (vsnprintf(path, sizeof(path), format, arguments) >= (int)sizeof(path))
        return -1;
    return open(path, flags | O_CLOEXEC);
}

static bool read_formatted(char *text, size_t bytes, const char *format, va_list arguments)
{
    int fd = open_formatted(O_RDONLY, format, arguments);
    size_t length = 0;
    ssize_t got = -1;

    if (fd >= 0) {
        while ((got = read(fd, text + length, bytes - 1 - length)) > 0)
            length += got;
        close(fd);
    }
    while (length > 0 && (got < 0 || isspace((unsigned char)text[length - 1])))
        length--;
    text[length] = '\0';
    return got == 0;
}

bool sysfs_read(char *text, size_t bytes, const char *path, ...)
{
    va_list arguments;

    va_start(arguments, path);
    bool found = read_formatted(text, bytes, path, arguments);
    va_end(arguments);
    return found;
}

long long sysfs_number(long long fallback, const char *path, ...)
{
    char text[32], *end;
    va_list arguments;

    va_start(arguments, path);
    read_formatted(text, sizeof(text), path, arguments);
    va_end(arguments);

    long long number = strtoll(text, &end, 10);

    return end == text ? fallback : number;
}

bool sysfs_exists(const char *path, ...)
{
    va_list arguments;

    va_start(arguments, path);
    int fd = open_formatted(O_PATH, path, arguments);
    va_end(arguments);
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}
