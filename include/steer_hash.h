/* The one hash that maps a key to its partition, compiled for both BPF and C.
 *
 * A key is taken as little-endian 8-byte words, the last one padded with zeroes (and all zeroes if
 * the length is a multiple of 8), and then its length. Bytes one at a time would be slower, and
 * would use up the verifier's budget. */
#pragma once
#include <linux/types.h>

#define STEER_INLINE static inline __attribute__((always_inline))
#define STEER_WORD_BYTES 8

/* Eight bytes at any alignment, the first in the lowest bits. */
STEER_INLINE __u64 steer_load_word(const void *bytes)
{
#ifdef __bpf__
    /* The compiler would turn a memcpy() of unknown alignment into eight loads. */
    __u64 word = *(const __u64 *)bytes;
#else
    __u64 word;

    __builtin_memcpy(&word, bytes, sizeof(word));
#endif
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word;
}

/* A bijection of `state` for each word, so keys that differ in one word never share a state. BPF
 * has no 128-bit product; the shift brings the well-mixed high half down instead. */
STEER_INLINE __u64 steer_hash_word(__u64 state, __u64 word)
{
    state = (state ^ word) * 0x9e3779b97f4a7c15ULL;
    return state ^ (state >> 32);
}

/* `tail` holds the key's last `length % 8` bytes. */
STEER_INLINE __u32 steer_hash_finish(__u64 state, __u64 tail, __u32 length)
{
    state = (steer_hash_word(state, tail) + length) * 0xd6e8feb86659fd93ULL;
    state = (state ^ (state >> 29)) * 0x9e3779b97f4a7c15ULL;
    return state >> 32;
}

#ifndef __bpf__
/* Reads nothing outside the key. */
static inline __u32 steer_partition(const void *key, __u32 length, __u64 seed, __u32 partition_mask)
{
    const unsigned char *bytes = key;
    __u32 tail_bytes = length % STEER_WORD_BYTES;
    __u64 state = seed, tail = 0;

    for (__u32 at = 0; at < length - tail_bytes; at += STEER_WORD_BYTES)
        state = steer_hash_word(state, steer_load_word(bytes + at));
    if (length > STEER_WORD_BYTES) {
        /* The key's last word, less the bytes already hashed. Two shifts, as one could be 64. */
        tail = steer_load_word(bytes + length - STEER_WORD_BYTES) >> (56 - 8 * tail_bytes) >> 8;
    } else {
        for (__u32 at = 0; at < tail_bytes; at++)
            tail |= (__u64)bytes[at] << (8 * at);
    }
    return steer_hash_finish(state, tail, length) & partition_mask;
}
#endif
