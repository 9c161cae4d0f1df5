/* Statistics as a page of Prometheus text. */
#pragma once
#include "base/buffer.h"
#include "server/metrics.h"

/* Asks `config->stats`, and appends the page. */
void metrics_page_write(struct buffer *page, const struct metrics_config *config);
