"""What a rank does from its start until it is stopped."""

import gc

import msgspec

from tokenloom.core.control import Control
from tokenloom.core.errors import TokenloomError
from tokenloom.core.options import EngineOptions
from tokenloom.core.pictures import Picture
from tokenloom.core.protocol import Constraint, RequestEvent
from tokenloom.engine.build import build_engine
from tokenloom.engine.engine import Engine
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo, enter_phase
from tokenloom.parallel.world import share_cores
from tokenloom.scheduler.step_plan import StepPlan
from tokenloom.workers.links import FrontEndLinks
from tokenloom.workers.lockstep import Lockstep
from tokenloom.workers.messages import Answer, Cancel, Command, Failure, Obey, RankFolder, SetVocabulary, Stop, Submit
from tokenloom.workers.peers import Peers
from tokenloom.workers.watchdog import IN_COMMAND


class _Worker:
    """The ranks of a replica go round together, so one that hangs silences the heartbeat."""

    def __init__(self, engine: Engine, options: EngineOptions, rank_folder: RankFolder) -> None:
        self._engine = engine
        self._world = engine.world
        self._lockstep = Lockstep(Peers(engine.world), options.tensor_parallel_size)
        self._front_end = FrontEndLinks(engine.world, options, rank_folder)
        self._group = engine.world.rank_info.rank // options.tensor_parallel_size
        self._last_constraint: Constraint | None = None
        self._last_pictures: tuple[Picture, ...] = ()
        self._decode_command = msgspec.msgpack.Decoder(Command).decode
        self._is_busy = False  # the whole replica
        self._is_stopped = False

    def run(self) -> None:
        self._front_end.open(self._engine.info, self._engine.stats())
        turn = self._turn_alone if self._world.replica_size == 1 else self._turn_together
        while not self._is_stopped:
            was_idle = not self._is_busy
            turn(self._front_end.receive(wait=was_idle))
            if was_idle and not self._is_busy:  # for a whole heartbeat
                self._engine.constraints.prepare()

    def _turn_alone(self, commands: list[msgspec.Raw]) -> None:
        self._is_busy = self._engine.is_busy
        self._take(commands)
        if not self._is_stopped:
            self._report(self._engine.step() if self._is_busy else [])

    def _turn_together(self, commands: list[msgspec.Raw]) -> None:
        """Commands travel with a step's header. Its plan is made by then, so they take effect in the next."""
        plan = self._engine.plan() if self._is_busy else StepPlan()
        agreed = self._lockstep.agree(plan, self._engine.is_busy or plan.num_tokens > 0, commands)
        events = self._engine.run(plan, agreed.sizes) if self._is_busy else []
        self._lockstep.note_events(events)
        self._report(events)
        self._is_busy = agreed.is_busy
        self._take(agreed.commands)

    def _report(self, events: list[RequestEvent]) -> None:
        self._front_end.report(events, self._engine.stats())

    def _take(self, encoded: list[msgspec.Raw]) -> None:
        self._is_busy |= bool(encoded)
        for raw in encoded:
            self._obey(self._decode_command(raw))

    def _obey(self, command: Command) -> None:
        match command:
            case Submit(request, group, same_constraint, same_pictures):
                if same_constraint:
                    request = msgspec.structs.replace(request, constraint=self._last_constraint)
                if same_pictures:
                    request = msgspec.structs.replace(request, pictures=self._last_pictures)
                self._last_constraint = request.constraint or self._last_constraint
                self._last_pictures = request.pictures
                if group == self._group:
                    self._engine.add(request)
            case Cancel(request_id):
                self._engine.cancel(request_id)
            case SetVocabulary(vocabulary):
                self._engine.constraints.set_vocabulary(vocabulary)
            case Obey(control, number):
                enter_phase(self._world.rank_info, IN_COMMAND)
                self._front_end.answer(Answer(number, self._control(control)))
                enter_phase(self._world.rank_info, "serving")
            case Stop():
                self._is_stopped = True

    def _control(self, command: Control) -> Failure | None:
        """Why the first rank that refused it did so. All replicas meet here."""
        own = b""
        try:
            self._engine.control(command)
        except TokenloomError as error:
            own = msgspec.msgpack.encode(Failure(type(error).__name__, str(error)))
        failures = self._world.control.exchange(own)
        return next((msgspec.msgpack.decode(failure, type=Failure) for failure in failures if failure), None)


def serve(options: EngineOptions, files: ConfigFiles, rank_info: RankInfo, rank_folder: RankFolder) -> None:
    share_cores(rank_info)
    engine = build_engine(options, files, rank_info)
    gc.freeze()  # a full collection would walk all of torch in mid-step
    enter_phase(rank_info, "serving")
    _Worker(engine, options, rank_folder).run()
