/* A growable queue of bytes. All zeroes is an empty buffer. Its user sets the bound. */
#pragma once
#include <string.h>

#include "base/base.h"

struct buffer {
    char *memory;
    size_t start, end, capacity;
};

void buffer_grow(struct buffer *buffer, size_t extra_bytes);
void buffer_free(struct buffer *buffer);

static inline size_t buffer_length(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

/* Only for a buffer that has been reserved in. */
static inline char *buffer_bytes(const struct buffer *buffer)
{
    return buffer->memory + buffer->start;
}

/* Room for `bytes` more at the end, to be followed by buffer_commit(). May move the contents. */
static inline char *buffer_reserve(struct buffer *buffer, size_t bytes)
{
    if (UNLIKELY(buffer->capacity - buffer->end <= bytes))
        buffer_grow(buffer, bytes);
    return buffer->memory + buffer->end;
}

static inline void buffer_commit(struct buffer *buffer, size_t bytes)
{
    buffer->end += bytes;
}

static inline void buffer_append(struct buffer *buffer, const void *bytes, size_t length)
{
    memcpy(buffer_reserve(buffer, length), bytes, length);
    buffer_commit(buffer, length);
}

static inline void buffer_clear(struct buffer *buffer)
{
    buffer->start = buffer->end = 0;
}

static inline void buffer_consume(struct buffer *buffer, size_t bytes)
{
    buffer->start += bytes;
    if (buffer->start == buffer->end)
        buffer_clear(buffer);
}
