#include "base/histogram.h"

static unsigned bucket_of(uint64_t duration_ns)
{
    uint64_t value = max_u64(duration_ns, 5) - 1; /* an upper edge belongs to its bucket */
    unsigned shift = 61 - __builtin_clzll(value);

    return min_u64(4 * shift + ((value >> shift) & 3), HISTOGRAM_BUCKETS - 1);
}

static uint64_t upper_edge_ns(unsigned bucket)
{
    return (uint64_t)(5 + bucket % 4) << (bucket / 4);
}

void histogram_record(struct histogram *histogram, uint64_t duration_ns)
{
    counter_add(&histogram->counts[bucket_of(duration_ns)], 1);
    counter_add(&histogram->sum_ns, duration_ns);
}

void histogram_merge(struct histogram *total, const struct histogram *part, int sign)
{
    for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++)
        counter_add(&total->counts[bucket], sign * LOAD_RELAXED(&part->counts[bucket]));
    counter_add(&total->sum_ns, sign * LOAD_RELAXED(&part->sum_ns));
}

uint64_t histogram_count_up_to(const struct histogram *histogram, uint64_t bound_ns)
{
    uint64_t count = 0;

    for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS && upper_edge_ns(bucket) <= bound_ns;
         bucket++)
        count += LOAD_RELAXED(&histogram->counts[bucket]);
    return count;
}

uint64_t histogram_quantile_ns(const struct histogram *histogram, double share)
{
    double wanted = share * (double)histogram_count_up_to(histogram, UINT64_MAX);
    uint64_t count = 0;

    for (unsigned bucket = 0; bucket < HISTOGRAM_BUCKETS; bucket++) {
        count += LOAD_RELAXED(&histogram->counts[bucket]);
        if (count > 0 && (double)count >= wanted)
            return upper_edge_ns(bucket);
    }
    return 0;
}
