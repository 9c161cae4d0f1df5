#include "server/spin.h"

#include <sched.h>

#define YIELD_EVERY_NS (8 * NS_PER_US)
/* A task that keeps the core this long is no passing client. A sleeper would preempt it on waking,
 * whereas a spinner waits out its time slice. */
#define RIVAL_NS (500 * NS_PER_US)
#define BAN_PER_RIVAL_NS 200
#define LONGEST_BAN_NS NS_PER_S

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

bool spin_again(struct spin *spin, uint64_t now_ns, bool polite)
{
    if (spin->idle_since_ns == 0) {
        spin->idle_since_ns = now_ns;
        spin->yield_at_ns = now_ns + YIELD_EVERY_NS;
    }
    if (now_ns - spin->idle_since_ns >= spin->budget_ns || now_ns < spin->banned_until_ns)
        return false;
    if (!polite || now_ns < spin->yield_at_ns) {
        relax();
        return true;
    }
    sched_yield();

    uint64_t away_ns = monotonic_ns() - now_ns;

    spin->yield_at_ns = now_ns + away_ns + YIELD_EVERY_NS;
    if (away_ns > RIVAL_NS)
        spin->banned_until_ns = now_ns + min_u64(away_ns * BAN_PER_RIVAL_NS, LONGEST_BAN_NS);
    return true;
}
