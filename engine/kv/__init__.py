"""The paged KV cache: pools, their allocator, block tables, the prefix cache and exports."""
