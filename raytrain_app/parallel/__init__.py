"""Groups of ranks, sharding and context parallelism."""
