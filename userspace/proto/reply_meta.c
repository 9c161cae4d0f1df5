/* The first line of a meta reply: a code, then the flags in the order they were asked for. */
#include "proto/key_coding.h"
#include "proto/reply.h"

static inline char *put_flag(char *to, char letter)
{
    to[0] = ' ';
    to[1] = letter;
    return to + 2;
}

static inline char *put_code(char *to, const struct reply *reply)
{
    switch (reply->outcome) {
    case OUTCOME_VALUE:
        return put_decimal(PUT_LITERAL(to, "VA "), reply->value_bytes);
    case OUTCOME_MISS:
        return PUT_LITERAL(to, "EN");
    case OUTCOME_NOT_FOUND:
        return PUT_LITERAL(to, "NF");
    case OUTCOME_EXISTS:
        return PUT_LITERAL(to, "EX");
    case OUTCOME_NOT_STORED:
        return PUT_LITERAL(to, "NS");
    default:
        return PUT_LITERAL(to, "HD");
    }
}

static char *put_key(char *to, const struct command *command)
{
    if (command_has(command, FLAG_BASE64))
        return put_flag(put_base64(to, command->key), 'b');
    return put_slice(to, command->key);
}

static char *put_ttl(char *to, uint32_t expires_s, uint32_t now_s)
{
    if (expires_s == 0)
        return PUT_LITERAL(to, "-1");
    return put_decimal(to, expires_s > now_s ? expires_s - now_s : 0);
}

#define LETTER(letter) (UINT64_C(1) << ((letter)&63))

/* Which flags this command answers, given how it ended. */
static inline uint64_t answered_letters(const struct command *command, const struct reply *reply)
{
    const uint64_t echoed = LETTER('k') | LETTER('O');
    const uint64_t timed = echoed | LETTER('c') | LETTER('t') | LETTER('T') | LETTER('N');

    if (command->operation == OP_STORE)
        return echoed | LETTER('c') | LETTER('s');
    if (command->operation == OP_DELETE || reply->outcome >= OUTCOME_MISS)
        return echoed;
    if (command->operation == OP_META_GET)
        return timed | LETTER('f') | LETTER('h') | LETTER('l') | LETTER('s');
    return timed;
}

char *reply_put_meta_head(char *to, const struct command *command, const struct reply *reply)
{
    uint64_t answered = answered_letters(command, reply);
    uint32_t expires_s = reply->expires_s;
    struct slice rest = command->text;

    to = put_code(to, reply);
    for (struct slice word; rest.length > 0 && (word = word_next(&rest)).length > 0;) {
        char letter = word.bytes[0];

        if (!(answered & LETTER(letter)))
            continue;
        switch (letter) {
        case 'c':
            to = put_decimal(put_flag(to, letter), reply->cas);
            break;
        case 'f':
            to = put_decimal(put_flag(to, letter), reply->client_flags);
            break;
        case 'h':
            to = put_decimal(put_flag(to, letter), reply->fetched);
            break;
        case 'k':
            to = put_key(put_flag(to, letter), command);
            break;
        case 'l':
            to = put_decimal(put_flag(to, letter), reply->idle_s);
            break;
        case 's':
            to = put_decimal(put_flag(to, letter), reply->value_bytes);
            break;
        case 't':
            to = put_ttl(put_flag(to, letter), expires_s, reply->now_s);
            break;
        case 'N':
            if (reply->created)
                expires_s = exptime_to_deadline(command->create_exptime, reply->now_s);
            break;
        case 'T':
            expires_s = exptime_to_deadline(command->exptime, reply->now_s);
            break;
        default:
            to = put_slice(PUT_LITERAL(to, " "), word);
        }
    }
    if (reply->win_taken)
        to = put_flag(to, 'Z');
    if (reply->stale)
        to = put_flag(to, 'X');
    if (reply->won)
        to = put_flag(to, 'W');
    return PUT_LITERAL(to, "\r\n");
}
