/* The CPU time that cgroups grant this process. */
#pragma once

/* The tightest quota of the process's cgroup and its ancestors, v1 or v2, rounded up to whole CPUs;
 * UINT_MAX if there is none. `root` is "" or a fixture tree. */
unsigned quota_cpus(const char *root);
