"""Claims the server's port. Light to import, since this comes before everything else."""

import errno
import socket

from tokenloom.core.errors import ConfigError


def claim_port(host: str, port: int) -> socket.socket:
    """A socket that is bound but does not listen yet: while the model loads, clients are refused, not left hanging."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host}: {error}. Check --host.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    claimed = socket.socket(family, kind, protocol)
    try:
        try:
            claimed.bind(address)  # without SO_REUSEADDR, which would let a second loading server bind as well
        except OSError:
            claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past an earlier run's closed connections
            claimed.bind(address)
    except OSError as error:
        claimed.close()
        raise _refusal(host, port, error) from None
    return claimed


def start_listening(claimed: socket.socket, stall_seconds: float) -> str:
    """Returns the host and the port, as a URL spells them."""
    host, port = claimed.getsockname()[:2]
    claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a connection whose unread data would keep it open for ever
        claimed.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * stall_seconds))
    try:
        claimed.listen(socket.SOMAXCONN)
    except OSError as error:
        raise _refusal(host, port, error) from None
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _refusal(host: str, port: int, error: OSError) -> ConfigError:
    if error.errno == errno.EADDRINUSE:
        return ConfigError(f"Port {port} on {host} is already in use. Choose another with --port.")
    return ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.")
