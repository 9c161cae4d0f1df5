/* A stream's fields. Private to stream.c, which is the transport, stream_handshake.c and
 * saved_stream.c. */
#pragma once
#include "sockets/tls/record.h"
#include "sockets/tls/stream.h"

/* A handshake message's type and length, and whether it asks for an update in return. */
#define KEY_UPDATE_BYTES 5
/* The last block of a record, and the MAC that may follow it. */
#define TAIL_BYTES (RECORD_BLOCK_BYTES + EVP_MAX_MD_SIZE)

struct tls_stream {
    struct transport transport;
    struct tls_streams *streams;
    struct record_suite suite;
    struct record_keys reading, writing;
    struct buffer partial; /* the start of a record that has not all come */
    /* An alert may be written while a send is under way, and that could move a single buffer. So
     * records are written to `encrypted`, which becomes `unsent` once the earlier ones have gone.
     */
    struct buffer encrypted, unsent;
    size_t taken_bytes;      /* of the text that the send under way was given */
    uint16_t fragment_bytes; /* the most text that the client takes in a record */
    uint8_t key_update[KEY_UPDATE_BYTES], key_update_bytes; /* it may span records */
    bool established, has_certificate, kernel_decrypts, kernel_encrypts;
    bool input_ended, output_ended;
    unsigned empty_sends; /* see kernel_tls_note_send() */
    char *failure;
    int fd;

    /* For the handshake. */
    enum security security;
    SSL *ssl;                     /* NULL before it begins, and after it ends */
    uint8_t tails[2][TAIL_BYTES]; /* the last bytes read, and written */
};

/* Ends the stream in both directions, and counts the error. */
void tls_stream_fail(struct tls_stream *stream, const char *why);
/* The same for a call that OpenSSL has just failed. */
void tls_stream_fail_in_openssl(struct tls_stream *stream);
/* Brings what its transport shows to the one above up to date. */
void tls_stream_publish(struct tls_stream *stream);
