/* Whoever started the process: a shell that waits for -d, an init script, or systemd. */
#pragma once
#include <stdbool.h>

/* Forks, before any thread exists. Only the child returns, with 0 or a negative errno. The parent
 * exits with 0 at supervisor_ready(), or as the child does if that ends first. */
int supervisor_daemonise(void);
/* A daemon also lets go of its terminal, unless `keep_output`. */
void supervisor_ready(bool keep_output);
void supervisor_stopping(void);

/* Returns 0 or a negative errno. */
int supervisor_write_pid_file(const char *path);
void supervisor_remove_pid_file(const char *path);
