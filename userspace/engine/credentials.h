/* The users who may log in. Read once; after that any thread may check a login. */
#pragma once
#include "base/slice.h"

struct credentials;

/* Reads "user:password" lines, the format of both -Y and MEMCACHED_SASL_PWDB. Returns 0, or a
 * negative errno after logging what is wrong. */
int credentials_load(struct credentials **out, const char *path);
/* NULL is allowed. */
void credentials_free(struct credentials *credentials);

/* The time taken does not depend on how much of a user or a password was right. */
bool credentials_match(const struct credentials *credentials, struct slice user,
                       struct slice password);
/* The same, but "user" and "user@HOST" are one name, as in Cyrus SASL, where HOST is this host. */
bool credentials_match_sasl(const struct credentials *credentials, struct slice user,
                            struct slice password);
