"""The generic path: any other causal model of transformers, through its own modules, on our paged KV cache."""
