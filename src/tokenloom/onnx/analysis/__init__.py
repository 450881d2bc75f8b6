"""Stage 1: traces the original, finds its attention layers, and knows how a sharded axis passes through each op."""
