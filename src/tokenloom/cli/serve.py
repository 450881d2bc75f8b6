"""`tokenloom serve`"""

import gc
import importlib
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from tokenloom.cli.engine_flags import EngineSettings, with_engine_flags
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options
from tokenloom.parallel.launch import torchrun_rank_info
from tokenloom.server.limits import ServerLimits
from tokenloom.server.port import claim_port

logger = logging.getLogger(__name__)

# On a CPU, two caches hold oneDNN's code for each shape of product, at over half a megabyte an entry. A server
# meets ever new token counts, so with their default of 1,024 entries it would grow for thousands of requests.
_ONEDNN_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_ONEDNN_CACHE_ENTRIES = 128
# Beside a thread that computes, the event loop waits this long for the GIL after each system call.
_GIL_SWITCH_SECONDS = 0.001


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
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    from tokenloom.session.session import Session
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
    frontend = Frontend(options)

    def load_front() -> None:
        importlib.import_module("tokenloom.server.http_server")
        frontend.load()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading, there is nothing to drain
    with claim_port(host, port) as claimed, ThreadPoolExecutor(1) as background:
        if not keys and not claimed.getsockname()[0].startswith(("127.", "::1")):
            logger.warning("Anyone who can reach %s can use this server. Guard it with --api-key.", host)
        loading = background.submit(load_front)
        with Session(frontend, start_engine(options, separate_process=True)) as session:
            loading.result()
            from tokenloom.server.exchange import ServedModel
            from tokenloom.server.http_server import HttpServer

            limits = ServerLimits(
                queue=max_queued_requests, connections=max(ServerLimits().connections, 2 * max_queued_requests)
            )
            served = ServedModel(session, served_model_name or [model], limits)
            gc.freeze()  # a full collection would walk every imported module, and stall the streams
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            HttpServer(served, keys, shutdown_timeout).serve_on(claimed)
