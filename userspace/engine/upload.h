/* Gathering a long value into the store's pages as its bytes arrive. Private to the engine. */
#pragma once
#include "engine/exchange.h"

/* The batch is one command with `upload` set. */
void upload_begin(struct exchange *exchange);
/* Takes bytes from the backlog. Clears `upload.active` once the command can run; until then says
 * why not: SESSION_IDLE for want of input, or SESSION_DEFERRED for want of memory. */
enum session_status upload_advance(struct lane *lane, struct exchange *exchange);
/* Gives back the pages and the budget, if it holds any. */
void upload_release(struct lane *lane, struct upload *upload);
