"""Stage 3: writes the graph that a rank runs, with the slices and collectives that the plan needs."""
