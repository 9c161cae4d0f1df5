/* A ring of pointers from one worker to another.
 *
 * It cannot overflow, so the writer never reads the reader's position: a worker sends a request
 * only with a credit, which comes back with the reply, and the ring holds both sides' credits. */
#pragma once
#include "base/base.h"

struct mailbox {
    _Atomic uint32_t written;
    void *slots[];
};

/* Either side's own view of a mailbox. */
struct mailbox_end {
    struct mailbox *mailbox;
    uint32_t position;
    uint32_t mask;
};

static inline void mailbox_push(struct mailbox_end *writer, void *message)
{
    writer->mailbox->slots[writer->position++ & writer->mask] = message;
    atomic_store_explicit(&writer->mailbox->written, writer->position, memory_order_release);
}

static inline uint32_t mailbox_waiting(const struct mailbox_end *reader)
{
    return atomic_load_explicit(&reader->mailbox->written, memory_order_acquire) - reader->position;
}

/* Only after mailbox_waiting() has counted the message. */
static inline void *mailbox_pop(struct mailbox_end *reader)
{
    return reader->mailbox->slots[reader->position++ & reader->mask];
}
