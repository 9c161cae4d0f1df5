/* Reply bytes in order: a buffer, with large values attached by reference instead of copied. */
#pragma once
#include <sys/uio.h>

#include "base/buffer.h"
#include "engine/transit.h"
#include "store/store.h"

/* A value up to this size is copied; a longer one that is a chain is attached. */
#define OUTPUT_COPY_BYTES 32768

/* All zeroes is an empty output. Replies are written straight to `text`. */
struct output {
    struct buffer text;
    struct buffer attachments;
    size_t attached_bytes;   /* of chains, still unread */
    size_t text_before_last; /* unread text that comes before the last attachment */
    size_t pinned_bytes;     /* charged to the transit budget */
};

static inline size_t output_length(const struct output *output)
{
    return buffer_length(&output->text) + output->attached_bytes;
}

/* Takes a new reference to the chain, and takes over the caller's transit_admit() of `length`. */
void output_attach(struct output *output, struct chain *chain, size_t length);

/* Moves the first `length` bytes of `from`, which must not end inside an attachment. */
void output_move(struct output *to, struct output *from, size_t length);

/* Describes up to `limit` of the first bytes, until the output is next changed. */
unsigned output_peek(const struct output *output, struct iovec *parts, unsigned capacity,
                     size_t limit);
/* Drops the first `length` bytes, copying them first unless `to` is NULL. */
void output_take(struct output *output, char *to, size_t length, struct store_worker *store,
                 struct transit *transit);
/* The output must be empty. */
void output_free(struct output *output);
