#include "engine/credentials.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/base.h"
#include "base/log.h"

#define FIELD_MAX_BYTES 256
#define USERS_MAX 1024

/* Padded with zeroes, so that every comparison covers the same bytes. */
struct field {
    uint64_t length;
    uint64_t words[FIELD_MAX_BYTES / sizeof(uint64_t)];
};

struct account {
    struct field user, password;
    struct field local_user; /* without this host's realm */
};

struct credentials {
    char host[HOST_NAME_MAX + 1];
    size_t count;
    struct account accounts[USERS_MAX];
};

/* Text that is too long keeps its length, and so equals no account's field. */
static struct field field_of(struct slice text)
{
    struct field field = {.length = text.length};

    memcpy(field.words, text.bytes, min_u64(text.length, FIELD_MAX_BYTES));
    return field;
}

static uint64_t field_difference(const struct field *a, const struct field *b)
{
    volatile uint64_t difference = a->length ^ b->length; /* volatile: no early exit */

    for (size_t index = 0; index < ARRAY_LENGTH(a->words); index++)
        difference |= a->words[index] ^ b->words[index];
    return difference;
}

static struct slice without_realm(const struct credentials *credentials, struct slice user)
{
    const char *at = memrchr(user.bytes, '@', user.length);

    if (at &&
        slice_is((struct slice){at + 1, user.bytes + user.length - at - 1}, credentials->host))
        user.length = at - user.bytes;
    return user;
}

static bool match(const struct credentials *credentials, struct slice user, struct slice password,
                  bool local)
{
    struct field given_user = field_of(user), given_password = field_of(password);
    unsigned matches = 0;

    for (size_t index = 0; index < credentials->count; index++) {
        const struct account *account = &credentials->accounts[index];

        matches += (field_difference(local ? &account->local_user : &account->user, &given_user) |
                    field_difference(&account->password, &given_password)) == 0;
    }
    return matches > 0;
}

bool credentials_match(const struct credentials *credentials, struct slice user,
                       struct slice password)
{
    return match(credentials, user, password, false);
}

bool credentials_match_sasl(const struct credentials *credentials, struct slice user,
                            struct slice password)
{
    return match(credentials, without_realm(credentials, user), password, true);
}

/* Returns NULL, or what is wrong with the line. */
static const char *add_account(struct credentials *credentials, const char *line)
{
    size_t length = strcspn(line, "\r\n");
    const char *colon = memchr(line, ':', length);

    if (length == 0)
        return NULL;
    if (!colon || colon == line || colon == line + length - 1)
        return "expected USER:PASSWORD";

    struct slice user = {line, colon - line}, password = {colon + 1, length - user.length - 1};

    if (user.length > FIELD_MAX_BYTES || password.length > FIELD_MAX_BYTES)
        return "a user or a password may have at most 256 bytes";
    if (credentials->count == USERS_MAX)
        return "there may be at most 1024 users";
    credentials->accounts[credentials->count++] = (struct account){
        field_of(user), field_of(password), field_of(without_realm(credentials, user))};
    return NULL;
}

static int read_accounts(struct credentials *credentials, FILE *file, const char *path)
{
    char line[2 * FIELD_MAX_BYTES + 8]; /* the start of a longer line is itself refused */
    const char *problem = NULL;
    unsigned number = 0;

    while (!problem && fgets(line, sizeof(line), file)) {
        number++;
        problem = add_account(credentials, line);
    }
    explicit_bzero(line, sizeof(line));
    if (problem)
        log_error("password file %s, line %u: %s", path, number, problem);
    else if (ferror(file))
        log_error("cannot read password file %s: %s", path, strerror(errno));
    else if (credentials->count == 0)
        log_error("password file %s names no user", path);
    else
        return 0;
    return -EINVAL;
}

int credentials_load(struct credentials **out, const char *path)
{
    FILE *file = fopen(path, "re");

    *out = NULL;
    if (!file) {
        int error = errno;

        log_error("cannot open password file %s: %s", path, strerror(error));
        return -error;
    }

    struct credentials *credentials = allocate_zeroed(1, sizeof(*credentials));

    gethostname(credentials->host, sizeof(credentials->host) - 1);

    int result = read_accounts(credentials, file, path);

    fclose(file);
    if (result == 0)
        *out = credentials;
    else
        credentials_free(credentials);
    return result;
}

void credentials_free(struct credentials *credentials)
{
    if (credentials)
        explicit_bzero(credentials, sizeof(*credentials));
    free(credentials);
}
