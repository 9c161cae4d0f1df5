/* Which CPUs the workers run on, and how they are scheduled. */
#pragma once
#include <pthread.h>
#include <sched.h>

#include "base/base.h"

struct placement {
    /* Best first: near the NIC, and whole cores before their SMT siblings. */
    uint16_t cpus[CPU_SETSIZE];
    unsigned cpu_count;
    /* How many CPUs' worth of time the process gets: cpu_count, or less under a cgroup quota. */
    unsigned usable_count;
};

/* Orders `allowed`, which is not empty. `interface` may be NULL. `root` is "" or a fixture tree. */
void placement_plan(struct placement *placement, const cpu_set_t *allowed, const char *interface,
                    const char *root);

/* SCHED_FIFO, `steps_above` the lowest priority. Returns 0 or a negative errno. */
int placement_make_realtime(pthread_t thread, unsigned steps_above);
