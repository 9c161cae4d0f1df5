/* The memory that only start-up needed. */
#pragma once

/* Returns free heap to the kernel, and unmaps the code of libraries that serve no request: about a
 * megabyte. Any that runs again is simply faulted back in from the page cache. */
void footprint_shed(void);
