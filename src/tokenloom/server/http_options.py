"""The settings of the HTTP layer: keys, TLS, CORS and the log."""

import ssl
from collections.abc import Sequence

import msgspec

from tokenloom.core.errors import ConfigError


class Cors(msgspec.Struct, frozen=True):
    origins: Sequence[str]
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    allow_credentials: bool = False


class HttpOptions(msgspec.Struct, frozen=True, kw_only=True):
    api_keys: Sequence[str] = ()
    public_metrics: bool = False
    tls: ssl.SSLContext | None = None
    cors: Cors | None = None
    root_path: str = ""
    shutdown_timeout: int = 300
    training_routes: bool = False
    logs_load: bool = True
    load_seconds: float = 10.0  # between the log's lines on load


def tls_context(
    certfile: str | None, keyfile: str | None, ca_certs: str | None, cert_reqs: int, ciphers: str | None
) -> ssl.SSLContext | None:
    """None if no flag asks for TLS."""
    if certfile is None:
        if keyfile or ca_certs or cert_reqs or ciphers:
            raise ConfigError("TLS needs --ssl-certfile.")
        return None
    if cert_reqs and not ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check the clients' certificates against.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(cert_reqs)
    flags = "--ssl-certfile and --ssl-keyfile"
    try:
        context.load_cert_chain(certfile, keyfile, password="")  # an encrypted key fails, and prompts for nothing
        if ca_certs:
            flags = "--ssl-ca-certs"
            context.load_verify_locations(ca_certs)
        if ciphers:
            flags = "--ssl-ciphers"
            context.set_ciphers(ciphers)
    except OSError as error:
        raise ConfigError(f"{flags} cannot be used: {error.strerror or error}.") from None
    return context
