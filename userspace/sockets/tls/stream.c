#include "sockets/tls/stream.h"

#include <sys/socket.h>

#include "sockets/net/limits.h"
#include "sockets/tls/kernel.h"
#include "sockets/tls/stream_state.h"

/* A stream keeps a buffer up to this size between replies, so that small ones allocate nothing. */
#define KEPT_BUFFER_BYTES 2048

void tls_stream_fail(struct tls_stream *stream, const char *why)
{
    struct tls_counters *counters = &stream->streams->counters;
    size_t bytes = strlen(why) + 1;

    atomic_fetch_add(stream->established ? &counters->protocol_errors : &counters->handshake_errors,
                     1);
    stream->failure = memcpy(reallocate(stream->failure, bytes), why, bytes);
    stream->input_ended = stream->output_ended = true;
}

void tls_stream_fail_in_openssl(struct tls_stream *stream)
{
    char why[OPENSSL_ERROR_BYTES];

    openssl_take_error(why);
    tls_stream_fail(stream, why);
}

const char *tls_stream_failure(const struct tls_stream *stream)
{
    return stream->failure;
}

static struct tls_stream *stream_of(struct transport *transport)
{
    return CONTAINER_OF(transport, struct tls_stream, transport);
}

void tls_stream_publish(struct tls_stream *stream)
{
    struct transport *transport = &stream->transport;

    if (buffer_length(&stream->partial) == 0 || stream->input_ended)
        buffer_free(&stream->partial);
    transport->has_partial_input = buffer_length(&stream->partial) > 0;
    transport->has_unsent = buffer_length(&stream->encrypted) + buffer_length(&stream->unsent) > 0;
    transport->held_bytes =
        stream->encrypted.capacity + stream->unsent.capacity + stream->partial.capacity;
}

/* Writing records. */

static void write_record(struct tls_stream *stream, uint8_t type, struct record_text *text,
                         size_t length)
{
    if (stream->output_ended)
        return;

    char *room = buffer_reserve(&stream->encrypted, length + RECORD_OVERHEAD_BYTES);
    size_t bytes =
        record_protect(&stream->suite, &stream->writing, type, text, length, (uint8_t *)room);

    buffer_commit(&stream->encrypted, bytes);
    if (UNLIKELY(bytes == 0))
        tls_stream_fail_in_openssl(stream);
}

static void write_alert(struct tls_stream *stream, uint8_t level, uint8_t description)
{
    struct iovec alert = {(uint8_t[]){level, description}, 2};

    if (!stream->kernel_encrypts)
        write_record(stream, SSL3_RT_ALERT, &(struct record_text){&alert, 0}, alert.iov_len);
    else if (!stream->output_ended)
        kernel_tls_send_alert(stream->fd, &alert);
}

/* Returns how much of the text it took. */
static ssize_t write_text(struct tls_stream *stream, const struct iovec *parts, unsigned count)
{
    size_t record_bytes =
        min_u64((size_t)stream->streams->settings->write_buffer_kib << 10, stream->fragment_bytes);
    struct record_text text = {parts, 0};
    size_t total = 0;

    for (unsigned i = 0; i < count; i++)
        total = min_u64(total + parts[i].iov_len, TLS_SLICE_BYTES);
    if (total == 0)
        return 0;
    buffer_reserve(&stream->encrypted, total + (total / record_bytes + 2) * RECORD_OVERHEAD_BYTES);
    /* In TLS 1.0 the next IV has been seen on the wire. An empty record makes a new one. */
    if (UNLIKELY(stream->suite.version == TLS1_VERSION) &&
        record_prepare(&stream->suite, &stream->writing) && stream->writing.block_bytes > 0)
        write_record(stream, SSL3_RT_APPLICATION_DATA, &text, 0);
    for (size_t left = total, length; (length = min_u64(left, record_bytes)) > 0; left -= length)
        write_record(stream, SSL3_RT_APPLICATION_DATA, &text, length);
    return stream->output_ended ? -EPROTO : (ssize_t)total;
}

/* Reading records. */

static void fail_with_alert(struct tls_stream *stream, uint8_t description)
{
    openssl.ERR_clear_error();
    write_alert(stream, SSL3_AL_FATAL, description);
    if (!stream->failure)
        tls_stream_fail(stream, openssl.SSL_alert_desc_string_long(description));
}

static void read_alert(struct tls_stream *stream, const uint8_t *alert, size_t length)
{
    char why[OPENSSL_ERROR_BYTES];

    if (length != 2) {
        fail_with_alert(stream, SSL_AD_DECODE_ERROR);
    } else if (alert[1] == SSL_AD_CLOSE_NOTIFY) {
        stream->input_ended = true;
    } else if (stream->suite.version == TLS1_3_VERSION ? alert[1] != SSL_AD_USER_CANCELLED
                                                       : alert[0] != SSL3_AL_WARNING) {
        snprintf(why, sizeof(why), "the client sent the alert: %s",
                 openssl.SSL_alert_desc_string_long(alert[1]));
        tls_stream_fail(stream, why);
    }
}

/* The kernel's keys cannot be changed, so there the request goes unanswered. */
static void answer_key_update(struct tls_stream *stream, struct iovec answer)
{
    if (stream->kernel_encrypts)
        return;
    write_record(stream, SSL3_RT_HANDSHAKE, &(struct record_text){&answer, 0}, answer.iov_len);
    if (!stream->output_ended && !record_update_keys(&stream->suite, &stream->writing))
        tls_stream_fail_in_openssl(stream);
}

/* It is the only handshake message that a TLS 1.3 client may send now, and must end its record. */
static void read_key_update(struct tls_stream *stream, const uint8_t *bytes, size_t length)
{
    uint8_t plain[KEY_UPDATE_BYTES] = {SSL3_MT_KEY_UPDATE, 0, 0, 1, SSL_KEY_UPDATE_NOT_REQUESTED};
    uint8_t *message = stream->key_update;

    if (length == 0 || stream->key_update_bytes + length > KEY_UPDATE_BYTES) {
        fail_with_alert(stream, SSL_AD_UNEXPECTED_MESSAGE);
        return;
    }
    memcpy(message + stream->key_update_bytes, bytes, length);
    stream->key_update_bytes = (stream->key_update_bytes + length) % KEY_UPDATE_BYTES;
    if (stream->key_update_bytes > 0)
        return;
    if (memcmp(message, plain, KEY_UPDATE_BYTES - 1) != 0)
        fail_with_alert(stream, SSL_AD_UNEXPECTED_MESSAGE);
    else if (message[KEY_UPDATE_BYTES - 1] > SSL_KEY_UPDATE_REQUESTED)
        fail_with_alert(stream, SSL_AD_ILLEGAL_PARAMETER);
    else if (!record_update_keys(&stream->suite, &stream->reading))
        tls_stream_fail_in_openssl(stream);
    else if (message[KEY_UPDATE_BYTES - 1] == SSL_KEY_UPDATE_REQUESTED)
        answer_key_update(stream, (struct iovec){plain, sizeof(plain)});
}

/* Returns how much of `text` is for the session. `others` counts the records of other kinds. */
static size_t read_record(struct tls_stream *stream, struct slice record, uint8_t *text,
                          unsigned *others)
{
    uint8_t type;
    int length = record_open(&stream->suite, &stream->reading, record, &type, text);

    if (LIKELY(length >= 0 && type == SSL3_RT_APPLICATION_DATA && stream->key_update_bytes == 0))
        return length;
    if (length < 0)
        fail_with_alert(stream, -length);
    else if (++*others > TLS_MOST_RECORDS_WITHOUT_DATA ||
             buffer_length(&stream->encrypted) > TLS_MOST_ANSWER_BYTES)
        tls_stream_fail(stream, "too many records without data");
    else if (type == SSL3_RT_ALERT)
        read_alert(stream, text, length);
    else if (type != SSL3_RT_HANDSHAKE)
        fail_with_alert(stream, SSL_AD_UNEXPECTED_MESSAGE);
    else if (stream->suite.version == TLS1_3_VERSION)
        read_key_update(stream, text, length);
    else
        write_alert(stream, SSL3_AL_WARNING, SSL_AD_NO_RENEGOTIATION);
    return 0;
}

/* The length of the record that starts with these bytes, as far as they tell. */
static size_t record_length(const char *start, size_t known_bytes)
{
    const uint8_t *header = (const uint8_t *)start;

    return RECORD_HEADER_BYTES +
           (known_bytes < RECORD_HEADER_BYTES ? 0 : header[3] << 8 | header[4]);
}

static struct slice take_front(struct slice *bytes, size_t most)
{
    struct slice front = {bytes->bytes, min_u64(bytes->length, most)};

    *bytes = (struct slice){front.bytes + front.length, bytes->length - front.length};
    return front;
}

/* Takes bytes off the front of `rest`, and returns a record if they complete one. */
static struct slice next_record(struct tls_stream *stream, struct slice *rest)
{
    struct buffer *partial = &stream->partial;
    size_t known = buffer_length(partial);
    size_t length = known ? record_length(buffer_bytes(partial), known)
                          : record_length(rest->bytes, rest->length);

    if (UNLIKELY(length > RECORD_HEADER_BYTES + RECORD_BODY_BYTES || length < known)) {
        fail_with_alert(stream, SSL_AD_RECORD_OVERFLOW);
        return (struct slice){0};
    }

    struct slice piece = take_front(rest, length - known);

    if (LIKELY(piece.length == length))
        return piece;
    buffer_reserve(partial, length - known);
    buffer_append(partial, piece.bytes, piece.length);
    piece = (struct slice){buffer_bytes(partial), buffer_length(partial)};
    if (piece.length < record_length(piece.bytes, piece.length))
        return (struct slice){0};
    buffer_clear(partial); /* its bytes stay until the next call */
    return piece;
}

/* The transport. */

static void receive(struct transport *transport, struct io *io, enum receive_mode mode)
{
    transport->below->ops->receive(transport->below, io, mode);
}

static void cancel_receive(struct transport *transport, struct io *io)
{
    transport->below->ops->cancel_receive(transport->below, io);
}

static void cancel_send(struct transport *transport, struct io *io)
{
    transport->below->ops->cancel_send(transport->below, io);
}

/* The text of as many records as possible goes up in one report, so that it is parsed as one batch.
 */
static void received(struct transport *transport, const char *bytes, ssize_t result,
                     size_t wire_bytes, bool more)
{
    struct tls_stream *stream = stream_of(transport);
    struct transport *above = transport->above;
    char text[2 * RECORD_BODY_BYTES];
    unsigned others = 0;
    size_t length = 0;

    if (result <= 0 || stream->kernel_decrypts) {
        above->ops->received(above, bytes, result, wire_bytes, more);
        return;
    }
    for (struct slice rest = {bytes, result}; rest.length > 0 && !stream->input_ended;) {
        struct slice record = next_record(stream, &rest);

        if (record.length > 0)
            length += read_record(stream, record, (uint8_t *)text + length, &others);
        if (length > sizeof(text) - RECORD_BODY_BYTES) {
            above->ops->received(above, text, (ssize_t)length, 0, true);
            length = 0;
        }
    }
    tls_stream_publish(stream);
    above->ops->received(above, text, length > 0 ? (ssize_t)length : -EAGAIN, wire_bytes,
                         more || stream->input_ended);
    if (stream->input_ended)
        above->ops->received(above, NULL, 0, 0, more);
}

/* Turns the result of a send of records into that of a send of text. */
static ssize_t end_send(struct tls_stream *stream, ssize_t result)
{
    if (result < 0)
        return result;
    buffer_consume(&stream->unsent, result);
    if (buffer_length(&stream->unsent) == 0 && stream->unsent.capacity > KEPT_BUFFER_BYTES)
        buffer_free(&stream->unsent);
    tls_stream_publish(stream);
    return (ssize_t)stream->taken_bytes;
}

static void sent(struct transport *transport, ssize_t result, size_t wire_bytes)
{
    struct tls_stream *stream = stream_of(transport);

    if (stream->kernel_encrypts)
        kernel_tls_note_send(stream->fd, &stream->empty_sends, result > 0);
    else
        result = end_send(stream, result);
    transport->above->ops->sent(transport->above, result, wire_bytes);
}

/* It takes no more text while earlier records are unsent. */
static ssize_t send_parts(struct transport *transport, struct io *io, const struct iovec *parts,
                          unsigned count)
{
    struct tls_stream *stream = stream_of(transport);
    struct transport *below = transport->below;
    ssize_t result = 0;

    if (stream->kernel_encrypts)
        return below->ops->send(below, io, parts, count);
    if (buffer_length(&stream->unsent) == 0) {
        struct buffer empty = stream->unsent;

        result = write_text(stream, parts, count);
        if (result < 0)
            return result;
        stream->unsent = stream->encrypted;
        stream->encrypted = empty;
        tls_stream_publish(stream);
    }
    stream->taken_bytes = result;
    result = below->ops->send(
        below, io, &(struct iovec){buffer_bytes(&stream->unsent), buffer_length(&stream->unsent)},
        1);
    return end_send(stream, result);
}

static void end_output(struct transport *transport)
{
    struct tls_stream *stream = stream_of(transport);

    if (stream->kernel_encrypts)
        kernel_tls_release_room(stream->fd);
    write_alert(stream, SSL3_AL_WARNING, SSL_AD_CLOSE_NOTIFY);
    stream->output_ended = true;
    tls_stream_publish(stream);
}

struct tls_stream *tls_stream_create(struct tls_streams *streams, struct transport *top, int fd,
                                     enum security security)
{
    static const struct transport_ops ops = {
        receive, cancel_receive, send_parts, cancel_send, end_output, received, sent,
    };
    struct tls_stream *stream = allocate_zeroed(1, sizeof(*stream));

    *stream = (struct tls_stream){.transport.ops = &ops,
                                  .streams = streams,
                                  .fd = fd,
                                  .security = security,
                                  .writing.encrypts = true,
                                  .fragment_bytes = RECORD_TEXT_BYTES};
    transport_stack(&stream->transport, top->below);
    transport_stack(top, &stream->transport);
    return stream;
}

void tls_stream_notify_close(struct tls_stream *stream)
{
    struct buffer *records = &stream->encrypted;

    if (stream->established && !stream->output_ended && buffer_length(&stream->unsent) == 0) {
        end_output(&stream->transport);
        if (buffer_length(records) > 0)
            send(stream->fd, buffer_bytes(records), buffer_length(records),
                 MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

void tls_stream_destroy(struct tls_stream *stream)
{
    transport_stack(stream->transport.above, stream->transport.below);
    record_wipe_keys(&stream->reading);
    record_wipe_keys(&stream->writing);
    buffer_free(&stream->partial);
    openssl.SSL_free(stream->ssl);
    buffer_free(&stream->encrypted);
    buffer_free(&stream->unsent);
    free(stream->failure);
    free(stream);
}
