/* Sets of CPUs as the kernel writes them: "0-3,8,10-11". */
#pragma once
#include <sched.h>
#include <stdbool.h>

/* Holds any list. */
#define CPULIST_TEXT_BYTES 4096

/* False for anything else, an empty list included. */
bool cpulist_parse(cpu_set_t *cpus, const char *text);
/* Returns `text`. */
const char *cpulist_format(const cpu_set_t *cpus, char text[CPULIST_TEXT_BYTES]);
