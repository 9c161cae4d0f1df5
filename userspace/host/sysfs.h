/* The small text files of /proc and /sys. Each path is a printf format, so that a caller can put a
 * fixture tree's root in front. */
#pragma once
#include "base/base.h"

/* Reads the file into `text`, without trailing white space. False, with `text` empty, if it cannot
 * be read. A longer file is cut short. */
__attribute__((format(printf, 3, 4))) bool sysfs_read(char *text, size_t bytes, const char *path,
                                                      ...);
/* The decimal number that the file starts with, or `fallback`. */
__attribute__((format(printf, 2, 3))) long long sysfs_number(long long fallback, const char *path,
                                                             ...);
__attribute__((format(printf, 1, 2))) bool sysfs_exists(const char *path, ...);
