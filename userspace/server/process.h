/* The process as its supervisor sees it. All return 0, or an exit status after saying what failed.
 */
#pragma once
#include "server/options.h"

/* First of all, before any thread: refuses root without -u, daemonises, raises the limits on
 * descriptors (for -c and `extra_fds` more), core files and locked memory, and holds
 * --cpu-latency-us. With -d the parent stays until process_ready(), and exits as the child did. */
int process_begin(const struct options *options, unsigned extra_fds);
/* With the memory mapped and the sockets open, still privileged: -k, the pid file, and giving
 * the -s socket to the -u user. */
int process_settle(const struct options *options);
/* Switches every thread to the -u user, if root, and drops the calling thread's capabilities, but
 * for those that attaching XDP again needs if `keep_for_xdp`. */
int process_drop_privileges(const struct options *options, bool keep_for_xdp);
/* Each other thread calls this once it is set up, before process_drop_privileges() runs. The
 * switch of user then interrupts it with a signal, and takes the two capabilities left for that. */
void process_drop_thread_capabilities(void);
/* Tells the waiting parent and systemd that requests are being served. */
void process_ready(const struct options *options);
/* Removes the pid file. */
void process_end(const struct options *options);
