/* One parsed request, in the same form for the text, meta and binary protocols. */
#pragma once
#include "base/base.h"
#include "base/buffer.h"
#include "base/slice.h"

struct chain;

/* Where a command runs. */
enum command_scope {
    /* On the holder of its key's partition. A multi-get is one command for each key. */
    SCOPE_KEY,
    /* On the worker that read it, when its turn to reply comes: errors, version, mn. */
    SCOPE_REPLY,
    /* The same, and nothing after it is parsed until it has run: stats, flush_all, quit, logins. */
    SCOPE_BARRIER,
    /* A barrier that visits the holder of `partition`, again and again until it is done. */
    SCOPE_SCAN,
};

/* Slices point into the parser's input, which stays put until the command has been answered. */
struct command {
    struct slice key; /* decoded */
    /* A store's value. `bytes` is NULL for an upload, which the session puts in `chain`. */
    struct slice value;
    struct chain *chain;
    struct buffer *scratch; /* a scan's own memory between steps, empty at first */
    uint64_t hash;          /* set by the session, with `partition` */
    uint16_t partition;
    uint8_t scope;      /* enum command_scope */
    bool upload;        /* the value follows in the stream; see parser_finish_upload() */
    bool upload_failed; /* there was no memory for it, and its bytes were skipped */
    bool waited;        /* it has been told to retry before */
};
