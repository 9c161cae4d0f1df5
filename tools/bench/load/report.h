/* The results of a run, as a table, JSON or CSV. */
#pragma once
#include <stdio.h>

#include "bench/load/results.h"

struct snapshot {
    double at_s; /* from the start of the measured time */
    char *stats; /* as from control_stats() */
};

struct report {
    const struct config *config;
    struct results results;
    double started_unix_s;
    double machine_busy_cpus;    /* the mean number of this host's CPUs that were not idle */
    struct snapshot first, last; /* around the measured time */
    struct snapshot *watched;    /* at its start and after each interval, with --watch */
    unsigned watched_count;
};

void report_table(const struct report *report, FILE *out);
void report_json(const struct report *report, FILE *out);
void report_csv(const struct report *report, FILE *out);
