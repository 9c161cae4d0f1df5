/* What doctor and tune need of the host. `root` is "" or a fixture tree. */
#pragma once
#include <sched.h>

#include "base/base.h"

#define CPU_DIRECTORY "%s/sys/devices/system/cpu"
#define GOVERNOR_PATH CPU_DIRECTORY "/cpu%u/cpufreq/scaling_governor"
#define IRQ_AFFINITY_PATH "%s/proc/irq/%u/smp_affinity_list"

/* False, after saying so, if the list cannot be read. */
bool machine_online_cpus(const char *root, cpu_set_t *cpus);
bool machine_runs_irqbalance(const char *root);

/* Runs a system program, with no shell, and returns its exit status or -1 if there is none. It is
 * looked for under `root` alone, so a fixture tree cannot reach the real host. Both its outputs
 * go into `output`. `words` ends with NULL. */
int machine_run(const char *root, const char *const *words, char *output, size_t output_bytes);
