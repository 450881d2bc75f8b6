"""What `LLM`, the commands, the benchmarks and the server share: requests in, replies out."""
