"""`tokenloom serve`"""

import gc
import importlib
import json
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import typer

from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.cli.vllm_flags import VllmStyleCommand
from tokenloom.core.errors import ConfigError
from tokenloom.core.logs import log_to_stderr
from tokenloom.core.options import engine_options
from tokenloom.parallel.launch import torchrun_rank_info
from tokenloom.server.http_options import Cors, HttpOptions, tls_context
from tokenloom.server.limits import ServerLimits
from tokenloom.server.port import claim_port

logger = logging.getLogger(__name__)

# On a CPU, two caches hold oneDNN's code for each shape of product, at over half a megabyte an entry. A server
# meets ever new token counts, so with their default of 1,024 entries it would grow for thousands of requests.
_ONEDNN_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_ONEDNN_CACHE_ENTRIES = 128
# Beside a thread that computes, the event loop waits this long for the GIL after each system call.
_GIL_SWITCH_SECONDS = 0.001


class ServeCommand(VllmStyleCommand):
    def invoke(self, ctx: Any) -> Any:
        """Sets up the log first, so that the notice about vLLM's flags has its format too."""
        log_to_stderr(logging.getLevelNamesMapping()[ctx.params["log_level"].upper()], ctx.params["log_format"])
        return super().invoke(ctx)


def _in_panel(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


@with_engine_flags()
def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")],
    settings: EngineSettings,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(envvar="TOKENLOOM_API_KEY", help="Guards all but /health. May be repeated.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The model's name in the API. May be repeated.")
    ] = None,
    max_queued_requests: Annotated[
        int, typer.Option(min=1, help="With this many replies waiting or running, more get a 429.")
    ] = ServerLimits().queue,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, help="Seconds that running requests get to finish after SIGTERM.")
    ] = 300,
    root_path: Annotated[str, typer.Option(help="A prefix that a proxy puts before every route.")] = "",
    enable_training_routes: Annotated[
        bool,
        typer.Option("--enable-training-routes", envvar="VLLM_SERVER_DEV_MODE", help="Let clients pause and update."),
    ] = False,
    lora_modules: Annotated[list[str] | None, _in_panel("LoRA", "Adapters to serve, each as NAME=PATH.")] = None,
    allow_runtime_lora_updating: Annotated[
        bool, _in_panel("LoRA", "Let clients load and unload adapters.", "--allow-runtime-lora-updating")
    ] = False,
    ssl_certfile: Annotated[str | None, _in_panel("TLS", "The certificate chain, in PEM.")] = None,
    ssl_keyfile: Annotated[str | None, _in_panel("TLS", "Its private key, if that is in another file.")] = None,
    ssl_ca_certs: Annotated[str | None, _in_panel("TLS", "The authorities that sign clients' certificates.")] = None,
    ssl_cert_reqs: Annotated[int, _in_panel("TLS", "Client certificates: 1 optional, 2 required.", min=0, max=2)] = 0,
    ssl_ciphers: Annotated[str | None, _in_panel("TLS", "An OpenSSL cipher list, for TLS 1.2.")] = None,
    allowed_origins: Annotated[list[str] | None, _in_panel("CORS", "Web pages that may call. Default: none.")] = None,
    allowed_methods: Annotated[list[str] | None, _in_panel("CORS", "Their methods. Default: all.")] = None,
    allowed_headers: Annotated[list[str] | None, _in_panel("CORS", "Their headers. Default: all.")] = None,
    allow_credentials: Annotated[bool, _in_panel("CORS", "Let them send cookies.", "--allow-credentials")] = False,
    public_metrics: Annotated[bool, _in_panel("Monitoring", "/metrics needs no key.", "--public-metrics")] = False,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        _in_panel("Monitoring", "The least that is logged.", envvar="VLLM_LOGGING_LEVEL", case_sensitive=False),
    ] = "info",
    log_format: Annotated[Literal["text", "json"], _in_panel("Monitoring", "The form of the log's lines.")] = "text",
    disable_log_stats: Annotated[bool, _in_panel("Monitoring", "Log no lines on load.", "--disable-log-stats")] = False,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from tokenloom.session.adapters import allows_updates, read_lora_modules
    from tokenloom.session.session import Session, check_options
    from tokenloom.text.frontend import Frontend
    from tokenloom.workers.start import start_engine

    options = engine_options(model, **settings)
    for name in _ONEDNN_CACHES:  # for the ranks, which inherit them
        os.environ.setdefault(name, str(_ONEDNN_CACHE_ENTRIES))
    rank_info = torchrun_rank_info(os.environ)
    if rank_info is not None and rank_info.rank != 0:
        start_engine(options, separate_process=True)  # serves rank 0, and then exits
    keys = [key.strip() for key in api_key or filter(None, [os.environ.get("VLLM_API_KEY")])]
    if not all(keys):
        raise ConfigError("The API key is empty. Give a key, or leave --api-key out.")
    origins, methods, headers = map(_listed, [allowed_origins, allowed_methods, allowed_headers])
    if not origins and (methods or headers or allow_credentials):
        raise ConfigError("CORS is off until --allowed-origins names the pages that may call, or *.")
    http_options = HttpOptions(
        api_keys=keys,
        public_metrics=public_metrics,
        tls=tls_context(ssl_certfile, ssl_keyfile, ssl_ca_certs, ssl_cert_reqs, ssl_ciphers),
        cors=Cors(origins, methods or ["*"], headers or ["*"], allow_credentials) if origins else None,
        root_path=f"/{root_path.strip('/')}".rstrip("/"),
        shutdown_timeout=shutdown_timeout,
        training_routes=enable_training_routes,
        logs_load=not disable_log_stats,
    )
    check_options(options)
    names = served_model_name or [model]
    adapters = read_lora_modules(lora_modules, options, names)
    updates_adapters = allows_updates(allow_runtime_lora_updating, options)
    frontend = Frontend(options)

    def load_front() -> None:
        importlib.import_module("tokenloom.server.http_server")
        frontend.load()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading, there is nothing to drain
    with claim_port(host, port) as claimed, ThreadPoolExecutor(1) as background:
        if not keys and not claimed.getsockname()[0].startswith(("127.", "::1")):
            logger.warning("Anyone who can reach %s can use this server. Guard it with --api-key.", host)
        logger.info("Loading %s", model)
        loading = background.submit(load_front)
        with Session(frontend, start_engine(options, separate_process=True)) as session:
            loading.result()
            for adapter in adapters:
                session.adapters.add(adapter)
            background.submit(session.load_grammars)  # if it fails, so does each request with a grammar
            from tokenloom.server.exchange import ServedModel
            from tokenloom.server.http_server import HttpServer

            limits = ServerLimits(
                queue=max_queued_requests, connections=max(ServerLimits().connections, 2 * max_queued_requests)
            )
            served = ServedModel(session, names, limits, updates_adapters)
            gc.freeze()  # a full collection would walk every imported module, and stall the streams
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            HttpServer(served, http_options).serve_on(claimed)


def _listed(values: list[str] | None) -> list[str]:
    """vLLM takes these flags' values as one JSON list."""
    match values:
        case [text] if text.lstrip().startswith("["):
            try:
                return list(map(str, json.loads(text)))
            except ValueError as error:
                raise ConfigError(f"{text} is not a valid JSON list: {error}.") from None
    return values or []
