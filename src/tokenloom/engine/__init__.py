"""Scheduling, the page pool, the step runner, sampling and worker processes."""
