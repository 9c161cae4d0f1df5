#include "bench/load/histogram.h"

#include <math.h>

uint64_t histogram_bucket_limit_ns(unsigned bucket)
{
    unsigned octave = bucket >> HISTOGRAM_STEP_BITS;
    unsigned shift = octave ? octave - 1 : 0;
    return ((uint64_t)(bucket - (shift << HISTOGRAM_STEP_BITS) + 1) << shift) - 1;
}

void histogram_merge(struct histogram *into, const struct histogram *from)
{
    into->count += from->count;
    into->sum_ns += from->sum_ns;
    into->max_ns = max_u64(into->max_ns, from->max_ns);
    for (unsigned i = 0; i < HISTOGRAM_BUCKETS; i++)
        into->buckets[i] += from->buckets[i];
}

uint64_t histogram_quantile_ns(const struct histogram *histogram, double quantile)
{
    uint64_t rank = max_u64((uint64_t)ceil(quantile * (double)histogram->count), 1);
    uint64_t seen = 0;
    for (unsigned i = 0; i < HISTOGRAM_BUCKETS - 1; i++) {
        seen += histogram->buckets[i];
        if (seen >= rank)
            return min_u64(histogram_bucket_limit_ns(i), histogram->max_ns);
    }
    return histogram->max_ns;
}
