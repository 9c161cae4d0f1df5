"""`make bench`: Keysteer against memcached, in interleaved pairs. See docs/benchmarking.md."""
