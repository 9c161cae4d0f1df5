/* Replies that pass keysteer-bench's checks with no cache behind them: a value is made from its
 * key, and a set is thrown away. */
#pragma once
#include "bench/load/items.h"

/* The most that answer() writes for a line of this length. */
size_t answer_max_bytes(const struct items *items, size_t line_bytes);
/* Answers one line, given without its CRLF, and returns the end of the reply. `*skip` becomes the
 * size of the body that follows the line. */
char *answer(const struct items *items, const char *line, size_t length, char *out, size_t *skip);
