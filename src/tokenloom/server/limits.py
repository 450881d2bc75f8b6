"""What one client may ask of the server. Each limit is far above real use; docs/server.md lists them."""

import msgspec


class ServerLimits(msgspec.Struct, frozen=True, kw_only=True):
    body_bytes: int = 32 * 2**20
    n: int = 128
    replies: int = 2048  # prompts times n
    stop_strings: int = 64
    stop_string_length: int = 1024
    tools: int = 1024
    queue: int = 4096  # replies that wait or run
    stored_responses: int = 1024
    stored_bytes: int = 256 * 2**20
    keep_alive_seconds: float = 10.0
    stall_seconds: float = 60.0  # a client that neither sends its body nor reads its stream
