"""Stage 2: decides which nodes run sharded, for context parallelism, tensor parallelism or a hints file."""
