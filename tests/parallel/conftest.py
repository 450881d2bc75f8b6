from tests.forked_ranks import forked_ranks, fresh_processes  # noqa: F401
