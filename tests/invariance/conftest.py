from tests.forked_ranks import forked_ranks  # noqa: F401
