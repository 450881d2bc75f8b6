"""What a training loop asks of an engine: new weights, sleep and pauses."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

from tokenloom.core.control import (
    AbandonUpdate,
    CheckServing,
    CloseUpdate,
    JoinTrainer,
    OpenUpdate,
    Pause,
    PauseMode,
    ResetEncoderCache,
    ResetPrefixCache,
    Resume,
    Sleep,
    SleepTag,
    UpdateCommand,
    WakeUp,
)
from tokenloom.core.errors import ConfigError, EngineDeadError, EngineUnavailableError, InvalidRequestError, one_line
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineClient
from tokenloom.session.weight_sources import WeightSource, commands_for, is_folder

_DRAIN_POLL_SECONDS = 0.02


class Training:
    """Its methods block, and may be called from any thread.

    With `may_wait`, other callers' requests wait for an update that is under way, so one that stalls is given up.
    """

    def __init__(self, engine: EngineClient, options: EngineOptions, may_wait: bool) -> None:
        self.is_paused = False
        self.asleep: set[SleepTag] = set()
        self._engine, self._options, self._may_wait = engine, options, may_wait
        self._lock = threading.RLock()
        self._refusal: str | None = None
        self._is_started = False  # between `start_update` and `finish_update`
        self._stall_timer: threading.Timer | None = None

    def check_serving(self) -> None:
        if (refusal := self._refusal) is not None:
            raise EngineUnavailableError(refusal)

    def reset_prefix_cache(self) -> None:
        self._engine.control(ResetPrefixCache())

    def reset_encoder_cache(self) -> None:
        self._engine.control(ResetEncoderCache())

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        _check_choice("mode", mode, get_args(PauseMode))
        with self._changing():
            while mode == "wait" and not self._is_drained():
                time.sleep(_DRAIN_POLL_SECONDS)
            self._engine.control(Pause("keep" if mode == "wait" else mode))
            self.is_paused = True
            if clear_cache:
                self.reset_prefix_cache()

    def resume(self) -> None:
        with self._changing():
            self._engine.control(Resume())
            self.is_paused = False

    def sleep(self, level: Any = 1, mode: PauseMode = "abort") -> None:
        if not self._options.enable_sleep_mode:
            raise ConfigError("Sleep needs enable_sleep_mode=True, or --enable-sleep-mode.")
        _check_choice("level", level, (1, 2))
        with self._changing():
            was_paused = self.is_paused
            self.pause(mode, clear_cache=False)
            try:
                self._engine.control(Sleep(int(level)))  # type: ignore[arg-type]
                self.asleep, self._is_started = set(get_args(SleepTag)), False
            finally:
                if not was_paused:
                    self.resume()

    def wake_up(self, tags: Iterable[Any] | None = None) -> None:
        waking: list[Any] = list(get_args(SleepTag) if tags is None else [tags] if isinstance(tags, str) else tags)
        for tag in waking:
            _check_choice("A tag", tag, get_args(SleepTag))
        with self._changing():
            self._engine.control(WakeUp(waking))
            self.asleep.difference_update(waking)

    def update_weights(self, source: WeightSource, partial: bool = False) -> None:
        if partial and is_folder(source):
            raise InvalidRequestError("A folder must hold a whole model. Send a part as (name, tensor) pairs.")
        self.send(commands_for(source), is_whole=is_folder(source), partial=partial)

    def send(self, commands: Iterable[UpdateCommand], is_whole: bool = False, partial: bool = False) -> None:
        """Into the update that was started, or else as a call of its own."""
        with self._updating():
            if not self._is_started:
                self._engine.control(OpenUpdate("whole" if is_whole or partial else "bucket"))
            for command in commands:
                self._engine.control(command)
            if not self._is_started:
                self._engine.control(CloseUpdate(partial))

    def join_trainer(self, command: JoinTrainer) -> None:
        self._engine.control(command)

    def start_update(self) -> None:
        with self._updating():
            self._engine.control(OpenUpdate("whole"))
            self._is_started = True

    def finish_update(self, partial: bool = False) -> None:
        with self._updating():
            self._is_started = False
            self._engine.control(CloseUpdate(partial))

    def _is_drained(self) -> bool:
        try:
            self._engine.control(Pause("wait"))
        except EngineUnavailableError:
            return False
        return True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                try:
                    self._engine.control(CheckServing(self._may_wait))
                    self._refusal = None
                except EngineUnavailableError as error:
                    self._refusal = str(error)

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        with self._changing():
            if self._stall_timer is not None:
                self._stall_timer.cancel()
                self._stall_timer = None
            try:
                yield
            except BaseException as error:
                self._abandon(one_line(error) or type(error).__name__)
                raise
            if self._may_wait and (self._is_started or self._is_incomplete()):
                self._stall_timer = threading.Timer(self._options.step_timeout, self._give_up)
                self._stall_timer.daemon = True
                self._stall_timer.start()

    def _is_incomplete(self) -> bool:
        try:
            self._engine.control(CheckServing(may_wait=False))
        except EngineUnavailableError:
            return True
        return False

    def _give_up(self) -> None:
        with contextlib.suppress(EngineDeadError), self._changing():
            if threading.current_thread() is self._stall_timer:
                self._abandon(f"Nothing came for {self._options.step_timeout:g} s (--step-timeout).")

    def _abandon(self, reason: str) -> None:
        self._is_started = False
        self._engine.control(AbandonUpdate(reason))


def _check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InvalidRequestError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r:.80}.")
