"""What can go wrong in sharding. A file that cannot be read is a `ModelError`, a bad option a `ConfigError`."""

from tokenloom.core.errors import TokenloomError


class ShardingError(TokenloomError):
    """Nothing in the graph can be sharded, or the sharded graph cannot run."""


class VerificationError(TokenloomError):
    """The ranks do not compute what the original computes."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"verification failed: {reason}")
        self.reason = reason
