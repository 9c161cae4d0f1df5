#include "bench/load/arrivals.h"

#include <math.h>

#include "bench/load/random.h"

/* Moves the clock until `requests` are expected to have arrived, across changes of rate. */
static void pass_time(struct arrivals *arrivals, double requests)
{
    for (; arrivals->step < arrivals->config->steps; arrivals->step++) {
        double per_ns = arrivals->config->rates[arrivals->step] * arrivals->share / NS_PER_S;
        double end_ns = arrivals->warmup_ns + arrivals->step_ns * (arrivals->step + 1);
        double in_step = (end_ns - arrivals->clock_ns) * per_ns;
        if (requests < in_step) {
            arrivals->clock_ns += requests / per_ns;
            arrivals->due_ns = (uint64_t)arrivals->clock_ns;
            return;
        }
        requests -= in_step;
        arrivals->clock_ns = end_ns;
    }
    arrivals->due_ns = ARRIVALS_NEVER;
}

void arrivals_advance(struct arrivals *arrivals)
{
    const struct arrivals_config *config = arrivals->config;
    if (config->kind == ARRIVALS_UNIFORM) {
        pass_time(arrivals, 1);
    } else if (arrivals->left_in_burst) {
        arrivals->left_in_burst--;
    } else {
        unsigned burst = config->kind == ARRIVALS_BURSTS ? config->burst : 1;
        arrivals->left_in_burst = burst - 1;
        pass_time(arrivals, -log(1 - random_unit(&arrivals->random)) * burst);
    }
}

void arrivals_init(struct arrivals *arrivals, const struct arrivals_config *config,
                   uint64_t warmup_ns, uint64_t duration_ns, unsigned thread, unsigned threads,
                   uint64_t seed)
{
    *arrivals = (struct arrivals){
        .config = config,
        .share = 1.0 / threads,
        .warmup_ns = (double)warmup_ns,
        .step_ns = (double)duration_ns / (double)max_u64(config->steps, 1),
        .random = seed,
    };
    if (config->kind == ARRIVALS_UNIFORM)
        pass_time(arrivals, (thread + 0.5) / threads); /* so that the threads take turns */
    else
        arrivals_advance(arrivals);
}
