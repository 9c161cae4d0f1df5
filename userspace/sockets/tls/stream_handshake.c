/* A stream's life until it is established. OpenSSL has no call that gives the state of its records,
 * so the stream learns that by following the handshake through OpenSSL's callbacks. */
#include <errno.h>
#include <stdio.h>

#include "base/log.h"
#include "sockets/tls/kernel.h"
#include "sockets/tls/stream_state.h"

int tls_verify_flags(enum tls_verify_mode mode)
{
    static const int flags[] = {
        [TLS_VERIFY_NONE] = SSL_VERIFY_NONE,
        [TLS_VERIFY_REQUEST] = SSL_VERIFY_PEER,
        [TLS_VERIFY_REQUIRE] = SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT,
        [TLS_VERIFY_ONCE] =
            SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT | SSL_VERIFY_CLIENT_ONCE,
    };

    return flags[mode];
}

static enum tls_verify_mode verify_mode_of(const struct tls_stream *stream)
{
    if (stream->security == SECURITY_DEFAULT)
        return stream->streams->settings->verify_mode;
    return stream->security == SECURITY_MUTUAL_TLS ? TLS_VERIFY_REQUIRE : TLS_VERIFY_NONE;
}

int tls_stream_count_session(SSL *ssl, SSL_SESSION *session)
{
    struct tls_stream *stream = openssl.SSL_get_ex_data(ssl, 0);

    (void)session;
    atomic_fetch_add(&stream->streams->counters.new_sessions, 1);
    return 0; /* no reference to the session is kept */
}

bool tls_stream_is_acceptable(const struct tls_stream *stream)
{
    return stream->suite.version >= TLS1_VERSION + stream->streams->settings->min_version &&
           (stream->has_certificate || verify_mode_of(stream) < TLS_VERIFY_REQUIRE);
}

/* The line is a label, the client's random number and the secret, as in an SSLKEYLOGFILE. */
void tls_stream_note_secret(const SSL *ssl, const char *line)
{
    struct tls_stream *stream = openssl.SSL_get_ex_data(ssl, 0);
    struct record_keys *keys = strstr(line, "CLIENT_TRAFFIC_SECRET_0 ")   ? &stream->reading
                               : strstr(line, "SERVER_TRAFFIC_SECRET_0 ") ? &stream->writing
                                                                          : NULL;
    size_t bytes;

    if (keys && openssl.OPENSSL_hexstr2buf_ex(keys->secret, sizeof(keys->secret), &bytes,
                                              strrchr(line, ' ') + 1, '\0')) {
        keys->secret_bytes = bytes;
        keys->sequence = 0;
    }
}

/* For a ServerHello that OpenSSL has written. */
static bool has_extension(const uint8_t *hello, size_t length, unsigned wanted)
{
    const size_t session_id_at = SSL3_HM_HEADER_LENGTH + 2 + SSL3_RANDOM_SIZE;
    /* After the session's id come the suite, the compression and the extensions' length. */
    size_t at = session_id_at + 1 + hello[session_id_at] + 2 + 1 + 2;

    for (; at + 4 <= length; at += 4 + (hello[at + 2] << 8 | hello[at + 3])) {
        if ((unsigned)(hello[at] << 8 | hello[at + 1]) == wanted)
            return true;
    }
    return false;
}

static void note_message(int written, int version, int type, const void *message, size_t length,
                         SSL *ssl, void *unused)
{
    struct tls_stream *stream = openssl.SSL_get_ex_data(ssl, 0);
    struct record_keys *keys = written ? &stream->writing : &stream->reading;
    const uint8_t *bytes = message;

    (void)version, (void)unused;
    if (type == SSL3_RT_HEADER)
        keys->sequence = bytes[0] == SSL3_RT_CHANGE_CIPHER_SPEC ? 0 : keys->sequence + 1;
    else if (type == SSL3_RT_HANDSHAKE && written && bytes[0] == SSL3_MT_SERVER_HELLO)
        stream->suite.encrypt_then_mac = has_extension(bytes, length, TLSEXT_TYPE_encrypt_then_mac);
}

/* In TLS 1.0 the handshake's last block in each direction is the first IV. */
/* NOLINTBEGIN(readability-non-const-parameter): OpenSSL chooses the types. */
static long note_tail(BIO *socket, int operation, const char *bytes, size_t room, int number,
                      long long_number, int result, size_t *moved)
{
    struct tls_stream *stream = (void *)openssl.BIO_get_callback_arg(socket);
    bool written = operation == (BIO_CB_WRITE | BIO_CB_RETURN);

    (void)room, (void)number, (void)long_number;
    if (result > 0 && (written || operation == (BIO_CB_READ | BIO_CB_RETURN))) {
        uint8_t *tail = stream->tails[written];
        size_t fresh = min_u64(*moved, TAIL_BYTES), kept = TAIL_BYTES - fresh;

        memmove(tail, tail + fresh, kept);
        memcpy(tail + kept, bytes + *moved - fresh, fresh);
    }
    return result;
}
/* NOLINTEND(readability-non-const-parameter) */

static enum tls_progress release(struct tls_stream *stream)
{
    openssl.SSL_free(stream->ssl);
    stream->ssl = NULL;
    return stream->established ? TLS_ESTABLISHED : TLS_FAILED;
}

void tls_stream_abandon(struct tls_stream *stream, const char *why)
{
    tls_stream_fail(stream, why);
    release(stream);
}

bool tls_stream_begin(struct tls_stream *stream, SSL_CTX *context)
{
    unsigned char mode = verify_mode_of(stream);
    SSL *ssl = stream->ssl = openssl.SSL_new(context);

    openssl.SSL_CTX_free(context);
    /* Resuming a session skips the check of the client's certificate. So a session is tied to its
     * mode, or one made on a btls: listener would open an mtls: one. */
    if (!ssl || !openssl.SSL_set_session_id_context(ssl, &mode, sizeof(mode)) ||
        !openssl.SSL_set_ex_data(ssl, 0, stream) || !openssl.SSL_set_fd(ssl, stream->fd)) {
        tls_stream_fail_in_openssl(stream);
        release(stream);
        return false;
    }
    openssl.SSL_set_verify(ssl, tls_verify_flags(mode), NULL);
    openssl.SSL_set_msg_callback(ssl, note_message);
    openssl.BIO_set_callback_arg(openssl.SSL_get_rbio(ssl), (char *)stream);
    openssl.BIO_set_callback_ex(openssl.SSL_get_rbio(ssl), note_tail);
    return true;
}

static void count_success(struct tls_stream *stream)
{
    struct tls_streams *streams = stream->streams;

    atomic_fetch_add(&streams->counters.handshakes, 1);
    atomic_fetch_add(&streams->counters.resumed_handshakes,
                     openssl.SSL_session_reused(stream->ssl));
    atomic_fetch_add(&streams->counters.kernel_senders, stream->kernel_encrypts);
    atomic_fetch_add(&streams->counters.kernel_receivers, stream->kernel_decrypts);
    if (streams->settings->kernel_tls && !stream->kernel_encrypts &&
        !atomic_exchange(&streams->warned_of_kernel, true))
        log_warning("ssl_kernel_tls: OpenSSL encrypts a connection itself, because it or the "
                    "kernel has no kTLS for the cipher. ssl_kernel_senders counts the others");
}

static void read_suite(struct record_suite *suite, const SSL *ssl)
{
    const SSL_CIPHER *agreed = openssl.SSL_get_current_cipher(ssl);
    int cipher = openssl.SSL_CIPHER_get_cipher_nid(agreed);
    int digest = openssl.SSL_CIPHER_get_digest_nid(agreed);

    suite->version = openssl.SSL_version(ssl);
    if (suite->version == TLS1_3_VERSION)
        digest = openssl.EVP_MD_get_type(openssl.SSL_CIPHER_get_handshake_digest(agreed));
    if (openssl.SSL_CIPHER_is_aead(agreed))
        suite->tag_bytes = strstr(openssl.SSL_CIPHER_standard_name(agreed) ?: "", "_CCM_8")
                               ? EVP_CCM8_TLS_TAG_LEN
                               : EVP_GCM_TLS_TAG_LEN;
    snprintf(suite->cipher, sizeof(suite->cipher), "%s",
             cipher == NID_undef ? "NULL" : openssl.OBJ_nid2sn(cipher));
    snprintf(suite->digest, sizeof(suite->digest), "%s",
             digest == NID_undef ? "" : openssl.OBJ_nid2sn(digest));
}

static bool take_keys(struct tls_stream *stream)
{
    const struct record_suite *suite = &stream->suite;
    struct record_keys *both[] = {&stream->reading, &stream->writing};

    read_suite(&stream->suite, stream->ssl);
    if (suite->version < TLS1_3_VERSION &&
        !record_derive_secrets(suite, stream->ssl, both[0], both[1]))
        return false;
    for (unsigned i = 0; i < ARRAY_LENGTH(both); i++) {
        size_t iv_bytes = suite->version == TLS1_VERSION ? both[0]->block_bytes : 0;
        size_t mac_bytes = suite->encrypt_then_mac ? both[0]->mac_bytes : 0;

        memcpy(both[i]->secret + both[i]->secret_bytes - iv_bytes,
               stream->tails[i] + TAIL_BYTES - mac_bytes - iv_bytes, iv_bytes);
        if (!record_prepare(suite, both[i]))
            return false;
    }
    return true;
}

/* OpenSSL reads no further than it must, so whatever followed the handshake is still in the socket.
 */
static enum tls_progress establish(struct tls_stream *stream)
{
    SSL *ssl = stream->ssl;
    unsigned fragment = openssl.SSL_SESSION_get_max_fragment_length(openssl.SSL_get_session(ssl));

    if (fragment >= TLSEXT_max_fragment_length_512 && fragment <= TLSEXT_max_fragment_length_4096)
        stream->fragment_bytes = 256 << fragment;
    stream->has_certificate = openssl.SSL_get0_peer_certificate(ssl) != NULL;
    stream->kernel_decrypts =
        openssl.BIO_ctrl(openssl.SSL_get_rbio(ssl), BIO_CTRL_GET_KTLS_RECV, 0, NULL) > 0;
    stream->kernel_encrypts =
        openssl.BIO_ctrl(openssl.SSL_get_wbio(ssl), BIO_CTRL_GET_KTLS_SEND, 0, NULL) > 0;
    if (!take_keys(stream)) {
        tls_stream_fail_in_openssl(stream);
        return release(stream);
    }
    if (stream->kernel_encrypts)
        kernel_tls_reserve_room(stream->fd);
    stream->established = true;
    count_success(stream);
    /* Otherwise OpenSSL would drop the session from its cache, as one that ended badly. */
    openssl.SSL_set_shutdown(ssl, SSL_SENT_SHUTDOWN);
    return release(stream);
}

static void explain_failure(struct tls_stream *stream, int system_error)
{
    long verdict = openssl.SSL_get_verify_result(stream->ssl);
    char cause[OPENSSL_ERROR_BYTES], why[2 * OPENSSL_ERROR_BYTES];

    if (openssl.ERR_peek_error() == 0) {
        tls_stream_fail(stream, strerror(system_error ?: ECONNRESET));
    } else if (verdict == X509_V_OK) {
        tls_stream_fail_in_openssl(stream);
    } else {
        openssl_take_error(cause);
        snprintf(why, sizeof(why), "%s (%s)", cause,
                 openssl.X509_verify_cert_error_string(verdict));
        tls_stream_fail(stream, why);
    }
}

enum tls_progress tls_stream_shake_hands(struct tls_stream *stream)
{
    int result = openssl.SSL_accept(stream->ssl);
    int system_error = errno;

    switch (openssl.SSL_get_error(stream->ssl, result)) {
    case SSL_ERROR_NONE:
        return establish(stream);
    case SSL_ERROR_WANT_READ:
        return TLS_WANTS_INPUT;
    case SSL_ERROR_WANT_WRITE:
        return TLS_WANTS_ROOM;
    default:
        explain_failure(stream, system_error);
        return release(stream);
    }
}
