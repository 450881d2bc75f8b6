"""What an engine does for each command, and whether it may run steps afterwards."""

from typing import TYPE_CHECKING

from tokenloom.core.control import (
    CheckServing,
    Control,
    LoadAdapter,
    OpenUpdate,
    Pause,
    PauseMode,
    ResetEncoderCache,
    ResetPrefixCache,
    Resume,
    Sleep,
    UnloadAdapter,
    UpdateCommand,
    WakeUp,
)
from tokenloom.core.errors import EngineUnavailableError, InvalidRequestError
from tokenloom.core.protocol import NEEDS_WEIGHTS
from tokenloom.engine.sleeper import Sleeper
from tokenloom.engine.updater import Updater

if TYPE_CHECKING:
    from tokenloom.engine.engine import Engine


class Commands:
    """Requests wait through a pause, a sleep and an update. They fail where the weights are left no whole model."""

    def __init__(self, sleeper: Sleeper, updater: Updater) -> None:
        self.pause: PauseMode | None = None
        self._sleeper, self._updater = sleeper, updater

    @property
    def holds_steps(self) -> bool:
        return self.pause in ("abort", "keep") or bool(self._sleeper.asleep) or self._updater.is_under_way

    @property
    def refusal(self) -> str | None:
        fault = self._updater.fault
        return fault and f"{fault} {NEEDS_WEIGHTS}"

    def obey(self, command: Control, engine: "Engine") -> None:
        """No step may be pending."""
        match command:
            case ResetPrefixCache():
                engine.scheduler.reset_prefix_cache()
            case ResetEncoderCache():
                if (pictures := engine.runner.pictures) is not None and pictures.encoder is not None:
                    pictures.encoder.clear()
            case LoadAdapter(key, path):
                engine.runner.adapters.load(key, path)
            case UnloadAdapter(key):
                engine.runner.adapters.unload(key)
            case Pause(mode):
                self._pause(mode, engine)
            case Resume():
                self.pause = None
            case Sleep(level):
                if self._updater.is_under_way:
                    self._updater.abandon("The engine was put to sleep.")
                engine.scheduler.reset_prefix_cache()
                self._sleeper.sleep(self._updater.discard_weights if level == 2 else list)
            case WakeUp(tags):
                self._sleeper.wake_up(tags)
            case CheckServing(may_wait):
                self._check_serving(may_wait)
            case _:
                self._update(command, engine)

    def _pause(self, mode: PauseMode, engine: "Engine") -> None:
        if mode == "wait" and self.pause in ("abort", "keep"):
            return
        self.pause = mode
        if mode == "abort":
            engine.end_requests("abort")
        elif mode == "wait" and engine.is_busy:
            raise EngineUnavailableError("Requests are still running.")

    def _update(self, command: UpdateCommand, engine: "Engine") -> None:
        if isinstance(command, OpenUpdate) and "weights" in self._sleeper.asleep:
            raise InvalidRequestError('The weights are asleep. Call wake_up(tags=["weights"]) before an update.')
        version = self._updater.version
        self._updater.obey(command)
        if self._updater.version != version:
            engine.scheduler.reset_prefix_cache()

    def _check_serving(self, may_wait: bool) -> None:
        if self._sleeper.asleep:
            raise EngineUnavailableError(f"The engine sleeps ({', '.join(sorted(self._sleeper.asleep))}). Wake it up.")
        if self.refusal is not None and not (may_wait and self.holds_steps):
            raise EngineUnavailableError(self.refusal)
