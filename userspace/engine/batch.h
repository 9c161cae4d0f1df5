/* Answering one batch of commands in request order, wherever they run. Private to the engine. */
#pragma once
#include "engine/exchange.h"

/* Goes as far as it can. SESSION_IDLE means that every command has been answered. */
enum session_status batch_advance(struct lane *lane, struct exchange *exchange);
/* Drops the replies that its groups hold. None is away, or every worker has stopped. */
void batch_abandon(struct lane *lane, struct exchange *exchange);
