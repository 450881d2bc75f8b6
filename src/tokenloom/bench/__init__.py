"""Device ceilings, kernel checks and timings, workloads and reports."""
