/* A partition's hash table, from keys to the addresses of records. It grows and shrinks a bucket at
 * a time (linear hashing) on pages from the pool, and keeps the ghosts of evicted keys. */
#pragma once
#ifdef __SSE2__
#include <emmintrin.h>
#endif
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "store/record.h"

#define BUCKET_SLOTS 7
#define BUCKET_GHOSTS 6

/* One cache line. Every bucket that has a `next` is full, and no overflow bucket is empty. */
struct __attribute__((packed, aligned(CACHE_LINE_BYTES))) bucket {
    uint16_t tags[BUCKET_SLOTS]; /* 0 marks a free slot */
    union __attribute__((packed)) {
        uint16_t ghosts[BUCKET_GHOSTS]; /* home bucket: tags, newest first */
        struct bucket *previous;        /* overflow bucket */
    };
    uint32_t address_low[BUCKET_SLOTS];
    uint8_t address_high[BUCKET_SLOTS];
    uint32_t next : 24; /* one more than a position in the overflow array */
};
_Static_assert(sizeof(struct bucket) == CACHE_LINE_BYTES, "a lookup reads one line");

/* Dense, so that it can always give back its last page. */
struct bucket_array {
    struct bucket **pages;
    uint32_t count, page_count, page_capacity;
};

struct index {
    uint32_t mask;  /* covers homes.count, which is 0 if there are no entries */
    uint32_t shift; /* of the buckets in a page */
    struct bucket_array homes, overflow;
    uint64_t entries;
    uint64_t seed;
};

struct slot {
    struct bucket *bucket; /* NULL if there is none */
    unsigned lane;
};

void index_init(struct index *index, const struct pool *pool, uint64_t seed);
/* Empties it in constant time. */
void index_clear(struct index *index, struct pool *pool);
void index_destroy(struct index *index);

/* The most that index_insert() will take. */
uint32_t index_pages_needed(const struct index *index, uint64_t hash);
/* These two invalidate every slot. Inserting reads the keys of other entries. */
void index_insert(struct index *index, struct grant *grant, uint64_t hash, uint64_t address);
void index_remove(struct index *index, struct pool *pool, uint64_t hash, struct slot slot);
/* Merges one bucket if the table is sparse, as each removal does. True if it did. */
bool index_shrink(struct index *index, struct pool *pool);

void index_add_ghost(struct index *index, uint64_t hash);
bool index_has_ghost(const struct index *index, uint64_t hash);

/* Returns a home bucket and moves the cursor, which starts and ends at 0. However the table is
 * resized meanwhile, an entry that stays in it is in the chain of some bucket returned. */
struct bucket *index_scan(const struct index *index, uint64_t *cursor);

static inline uint64_t index_hash(uint64_t seed, const char *key, size_t length)
{
    return XXH3_64bits_withSeed(key, length, seed);
}

static inline uint16_t index_tag(uint64_t hash)
{
    uint16_t tag = hash >> 48;

    return tag ? tag : 1;
}

static inline struct bucket *index_bucket(const struct index *index,
                                          const struct bucket_array *array, uint32_t position)
{
    return &array->pages[position >> index->shift][position & ((1U << index->shift) - 1)];
}

/* The index must not be empty. */
static inline struct bucket *index_home(const struct index *index, uint64_t hash)
{
    uint32_t position = hash & index->mask;
    uint32_t unsplit = position & index->mask >> 1;

    return index_bucket(index, &index->homes, position < index->homes.count ? position : unsplit);
}

static inline struct bucket *index_next(const struct index *index, const struct bucket *bucket)
{
    return bucket->next ? index_bucket(index, &index->overflow, bucket->next - 1) : NULL;
}

/* A bit for each slot that holds `tag`. */
static inline unsigned bucket_match(const struct bucket *bucket, uint16_t tag)
{
    unsigned lanes = 0;

#ifdef __SSE2__
    __m128i same = _mm_cmpeq_epi16(_mm_load_si128((const void *)bucket), _mm_set1_epi16(tag));

    lanes = _mm_movemask_epi8(_mm_packs_epi16(same, same));
#else
    for (unsigned lane = 0; lane < BUCKET_SLOTS; lane++)
        lanes |= (unsigned)(bucket->tags[lane] == tag) << lane;
#endif
    return lanes & ((1U << BUCKET_SLOTS) - 1);
}

static inline unsigned bucket_used(const struct bucket *bucket)
{
    return bucket_match(bucket, 0) ^ ((1U << BUCKET_SLOTS) - 1);
}

static inline uint64_t bucket_address(const struct bucket *bucket, unsigned lane)
{
    return (uint64_t)bucket->address_high[lane] << 32 | bucket->address_low[lane];
}

static inline void slot_set_address(struct slot slot, uint64_t address)
{
    slot.bucket->address_low[slot.lane] = (uint32_t)address;
    slot.bucket->address_high[slot.lane] = address >> 32;
}

static inline uint64_t slot_address(struct slot slot)
{
    return bucket_address(slot.bucket, slot.lane);
}

static inline __attribute__((always_inline)) struct slot
index_find(const struct index *index, const struct pool *pool, const struct store_key *key)
{
    struct bucket *bucket = LIKELY(index->homes.count) ? index_home(index, key->hash) : NULL;

    for (; bucket; bucket = index_next(index, bucket)) {
        for (unsigned m = bucket_match(bucket, index_tag(key->hash)); m; m &= m - 1) {
            struct slot slot = {bucket, __builtin_ctz(m)};
            const struct record *record = record_at(pool, slot_address(slot));

            if (LIKELY(record->key_bytes == key->length &&
                       memcmp(record->key, key->bytes, key->length) == 0))
                return slot;
        }
    }
    return (struct slot){0};
}

/* The slot of a live record. */
struct slot index_locate(const struct index *index, uint64_t hash, uint64_t address);
