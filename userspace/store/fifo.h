/* A log of records on a list of pages: written at the head, consumed at the tail. */
#pragma once
#include "store/chain.h"

struct fifo {
    uint32_t tail, head; /* pages; an empty log has none */
    uint64_t item_bytes; /* of live items, their chains included */
    uint64_t dead_bytes; /* dead records and slack */
};

/* The first `head_bytes` of a record must share a page. */
static inline uint32_t fifo_room(const struct fifo *fifo, const struct pool *pool,
                                 uint32_t head_bytes)
{
    uint32_t room = pool->page_bytes - LOAD_RELAXED(&pool->pages[fifo->head].end);

    return fifo->head == NO_PAGE || room < head_bytes ? 0 : room;
}

static inline uint32_t fifo_pages_needed(const struct fifo *fifo, const struct pool *pool,
                                         uint32_t head_bytes, uint32_t bytes)
{
    uint32_t room = fifo_room(fifo, pool, head_bytes);

    return bytes <= room ? 0 : pool_pages_for(pool, bytes - room);
}

static inline uint64_t fifo_tail_address(const struct fifo *fifo, const struct pool *pool)
{
    return page_address(pool, fifo->tail) + pool->pages[fifo->tail].begin;
}

/* Makes space for a record, and returns its address. */
uint64_t fifo_push(struct fifo *fifo, struct grant *grant, uint32_t head_bytes, uint32_t bytes);
/* Passes the record at the tail, freeing the pages that it leaves empty. */
void fifo_pop(struct fifo *fifo, struct pool *pool, uint32_t bytes);
/* Copies a value in behind the head of the record at `address`. */
void fifo_write_value(struct pool *pool, uint64_t address, uint32_t head_bytes,
                      const struct value *value);
