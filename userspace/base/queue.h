/* Intrusive first-in first-out queues. They never fill: an object carries its own link, and is in
 * at most one queue for each. All zeroes is an empty queue. */
#pragma once
#include "base/base.h"

struct link {
    struct link *next;
};

/* For one thread. */
struct queue {
    struct link *first, *last;
};

static inline bool queue_is_empty(const struct queue *queue)
{
    return !queue->first;
}

static inline void queue_push(struct queue *queue, struct link *link)
{
    link->next = NULL;
    if (queue->first)
        queue->last->next = link;
    else
        queue->first = link;
    queue->last = link;
}

static inline struct link *queue_pop(struct queue *queue)
{
    struct link *first = queue->first;

    if (first)
        queue->first = first->next;
    return first;
}

/* Empties the queue into the result, so that what is pushed meanwhile waits for the next pass. */
static inline struct queue queue_take_all(struct queue *queue)
{
    struct queue all = *queue;

    queue->first = NULL;
    return all;
}

/* Any thread may push, and one takes. Pushing hands the object over. */
struct inbox {
    struct link *_Atomic newest;
};

static inline bool inbox_is_empty(struct inbox *inbox)
{
    return !LOAD_RELAXED(&inbox->newest);
}

static inline void inbox_push(struct inbox *inbox, struct link *link)
{
    struct link *newest = LOAD_RELAXED(&inbox->newest);

    do
        link->next = newest;
    while (!atomic_compare_exchange_weak(&inbox->newest, &newest, link));
}

static inline struct queue inbox_take_all(struct inbox *inbox)
{
    struct link *link = inbox_is_empty(inbox) ? NULL : atomic_exchange(&inbox->newest, NULL);
    struct queue oldest_first = {.last = link};

    while (link) {
        struct link *older = link->next;

        link->next = oldest_first.first;
        oldest_first.first = link;
        link = older;
    }
    return oldest_first;
}
