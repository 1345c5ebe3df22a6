"""The one path from a call to the candidate that runs it.

    fast key (optional) -> key -> problem -> a task for each part -> a verdict for each -> a choice, which is cached

A choice carries the epoch in which it was made. Tuning starts a new one, so a known call pays one comparison for that.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hotops.runtime.hollow import is_rehearsing
from hotops.runtime.layouts import matcher
from hotops.runtime.modes import has_saved_tensor_hooks, in_backward, interception, is_plain
from hotops.runtime.scopes import setting
from hotops.tuner import host_cost, log, state
from hotops.tuner.arguments import Arguments, Candidate, flatten, replace_each
from hotops.tuner.choosing import Verdict, verdict
from hotops.tuner.host_cost import is_replayed
from hotops.tuner.operator import NoKernel, NoWork, Operator
from hotops.tuner.profiling import current_profiling_run
from hotops.tuner.session import online_session
from hotops.tuner.settings import backend_is_out_of_sight, backend_override, current_backend, mode, verbosity
from hotops.tuner.task import Task, is_kernel

MAX_CHOICES = 4096
"""Choices that one operator remembers. Past it, it starts afresh: kernels stay compiled."""

MAX_FLOAT_VALUES = 64
"""Calls that differ in their floats alone. Past it a schedule is changing them, and choosing anew would never pay."""

WHOLE = "call"
"""The role of the only part, where a call is tuned as a whole."""

P = TypeVar("P")

Parts = dict[str, tuple[Operator[Any], Arguments]]
"""By role, each with arguments like those that it will get."""

Guarded = tuple[Sequence[Tensor], object]

_UNHASHABLE = AttributeError, LookupError, RuntimeError, TypeError
"""What building a key raises for a sparse or nested tensor, or for an argument of the wrong type."""


class Choice(NamedTuple):
    name: str
    reason: str
    run: Candidate
    backend: str
    epoch: int = state.PROVISIONAL
    replay: str | None = None
    """What a graph captures, where that differs."""


_forecasts: ContextVar[dict[Hashable, Choice]] = ContextVar("hotops.forecasts")
_witness: ContextVar[Callable[["Dispatcher[Any]", Choice], None] | None] = ContextVar("hotops.witness", default=None)


@contextmanager
def witnessing(until: Callable[[Choice], bool]) -> Iterator[list[Choice]]:
    """Collects what hotops' operators choose for this thread's calls, up to the first choice that meets `until`."""
    choices: list[Choice] = []

    def note(operator: "Dispatcher[Any]", choice: Choice) -> None:
        if operator.ours and not (interception() or state.is_measuring() or (choices and until(choices[-1]))):
            choices.append(choice)

    with setting(_witness, note):
        yield choices


class _FastPath:
    __slots__ = "backend", "choice", "falls_back", "guard", "has_replay", "quick_epoch", "settings"

    def __init__(
        self, choice: Choice, falls_back: bool, guard: Callable[..., bool] | None = None, settings: object = None
    ) -> None:
        self.choice, self.falls_back, self.guard, self.settings = choice, falls_back, guard, settings
        self.quick_epoch = choice.epoch if falls_back and choice.backend == current_backend() else None
        """In this epoch and under this `with backend`, a fallback needs no second look."""
        self.backend, self.has_replay = backend_override(), bool(choice.replay)


class Dispatcher(Operator[P]):
    """An operator that can be called."""

    is_optional = False
    """Whether PyTorch may answer under the backend "triton", as for calls that only the rewriter sends here."""
    fast_key: Callable[[Arguments], Hashable] | None = None
    """Optional, where a call is too short to afford `key`: a cheaper one, or None for a call that is unusual.

    Different problems may share one. That is harmless for a fallback, but a kernel also needs `guarded` to match.
    """
    follows_lookalikes = True
    """Whether a fast key alone may send a call to `reference`. False where PyTorch needs its input adjusted first."""

    def __init__(self) -> None:
        super().__init__()
        self.__name__ = self.name  # what an FX graph prints for a call to it
        self._choices: dict[Hashable, Choice] = {}
        self._float_values = Counter[Hashable]()
        self._fast_paths: dict[Hashable, _FastPath] = {}

    @abstractmethod
    def key(self, *args: Any) -> Hashable:
        """Equal for calls that are the same problem. Runs on every call, so it validates nothing, but it may raise."""

    def near_key(self, fast_key: Hashable, args: Arguments) -> Hashable:
        """A coarser fast key, which spares a new size the cost of choosing. None keeps a call off the fast path."""
        return fast_key

    def guarded(self, args: Arguments) -> Guarded:
        """The call's tensors, and all else that `fast_key` leaves out. On a match, the fast path may run a kernel."""
        return (), None

    def needs_kernel(self, problem: P) -> str | None:
        """Why PyTorch's own operator will not do, however fast it is, or None."""
        return None

    def parts(self, problem: P, args: Arguments) -> Parts:
        """What is tuned for a call. All parts are chosen at the call, so backward chooses nothing."""
        return {WHOLE: (self, args)}

    def assembled(self, problem: P, runs: dict[str, Candidate]) -> Candidate:
        """The whole call, from a candidate for each role."""
        return runs[WHOLE]

    def traced(self, *args: Any) -> Any:
        """What Dynamo sees of a call. It would break its graph on the lookup."""
        return self.reference(*args)

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.traced(*args)
        if self.fast_key is None:
            return self.choose(args).run(*args)
        try:
            key = self.fast_key(args)
            path = self._fast_paths.get(key)
        except _UNHASHABLE:
            return self.choose(args).run(*args)
        if path is None:
            return self._open_fast_path(key, args)
        is_usual = path.quick_epoch == state.epoch and path.backend == backend_override() and not _witness.get()
        if is_usual and not (path.has_replay and is_replayed()):
            return self.reference(*args)
        choice = path.choice
        if (choice.epoch != state.epoch or choice.backend != current_backend()) and is_due(choice):
            return self._open_fast_path(key, args)
        if path.falls_back and not (choice.replay and is_replayed()):
            self._witnessed(choice)
            return self.reference(*args)
        if path.guard and not interception():
            tensors, settings = self.guarded(args)
            if settings == path.settings and path.guard(*tensors):
                return self._witnessed(choice).run(*args)
        return self.choose(args).run(*args)

    def choose(self, args: Arguments) -> Choice:
        if reason := interception():
            return self._forecast(args) if is_rehearsing() else self._fall_back(reason)
        try:
            key = self.key(*args)
            choice = self._choices.get(key)
            has_new_floats = choice is None and any(isinstance(each, float) for each in flatten(args))
            without_floats = self.key(*replace_each(float, type, args)) if has_new_floats else key
        except _UNHASHABLE:
            return self._witnessed(self._fall_back("an argument is not a dense tensor or a plain value"))
        if choice is None:
            choice = self._choose_first(key, without_floats, args)
        elif (choice.epoch != state.epoch or choice.backend != current_backend()) and is_due(choice):
            choice = self._decide(args, current_backend())
            if current_profiling_run() is None:
                self._choices[key] = choice
        return self._witnessed(choice)

    def _witnessed(self, choice: Choice) -> Choice:
        if witness := _witness.get():
            witness(self, choice)
        return choice

    def _forecast(self, args: Arguments) -> Choice:
        """The likely choice, made apart from the real one: a candidate may keep what it has built on hollow tensors."""
        forecasts, key = _forecasts.get(), (self, self.key(*args))
        if key not in forecasts:
            forecasts[key] = self._fall_back("a rehearsal", excused=True)
            if current_backend() != "torch" and not current_profiling_run():
                with suppress(NoKernel):
                    forecasts[key] = self._settle(args, current_backend(), state.PROVISIONAL)
        return forecasts[key]

    def _choose_first(self, key: Hashable, without_floats: Hashable, args: Arguments) -> Choice:
        backend = current_backend()
        if current_profiling_run():
            return self._decide(args, backend)
        if self._float_values[without_floats] >= MAX_FLOAT_VALUES and backend != "triton":
            return self._fall_back("a float among its arguments keeps changing")
        choice = self._decide(args, backend)
        if len(self._choices) >= MAX_CHOICES:
            for cache in self._choices, self._float_values, self.proven:
                cache.clear()
        self._choices[key] = choice
        self._float_values[without_floats] += 1
        return choice

    def _open_fast_path(self, key: Hashable, args: Arguments) -> Any:
        """Makes a key's first call. Its choice stays, or a checkpoint's recomputation could take another path."""
        paths = self._fast_paths
        try:
            near = None if key is None or interception() else self.near_key(key, args)
        except _UNHASHABLE:
            near = None
        if near is None:
            return self.choose(args).run(*args)
        # A fast path hides every call that looks alike from the tuner and the log.
        if current_profiling_run() or online_session() or mode() != "use" or verbosity():
            paths.pop(key, None)
            paths.pop(near, None)
            return self.choose(args).run(*args)

        if len(paths) >= MAX_CHOICES:
            paths.clear()
        if (path := paths.get(near)) and not is_due(path.choice):
            paths[key] = _FastPath(path.choice, path.falls_back)
            return self(*args)
        choice = self.choose(args)
        result = choice.run(*args)  # an invalid call must not decide how valid ones run
        falls_back = self.follows_lookalikes and choice.name == self.baseline and choice.backend != "triton"
        if choice.epoch == state.PROVISIONAL and not self.follows_lookalikes:  # a guard would be stale by the next call
            paths.pop(key, None)
            return result
        tensors, settings = self.guarded(args) if choice.replay or not falls_back else ((), None)
        guard = matcher(tensors) if tensors and all(map(is_plain, tensors)) else None
        paths[key] = paths[near] = _FastPath(choice, falls_back, guard, settings)
        return result

    def _decide(self, args: Arguments, backend: str) -> Choice:
        epoch, postponements, profile = state.epoch, state.postponements, current_profiling_run()
        try:
            if backend == "torch":
                raise NoWork('the backend is "torch"')
            choice = self._settle(args, backend, epoch)
        except NoKernel as obstacle:
            log.say(3, f"{self.name}: runs {self.baseline}: {obstacle}")
            if not (self.ours or profile or isinstance(obstacle, NoWork)) and online_session():
                log.warn_once(f"{self.name} cannot be tuned: {obstacle}")
            if profile:
                profile.obstacles[f"{self.name}: {obstacle}"] += 1
            return self._fall_back(str(obstacle), excused=isinstance(obstacle, NoWork))._replace(epoch=epoch)
        # A checkpoint's recomputation must get the same choice, so there it has to last.
        is_postponed = state.postponements != postponements and not has_saved_tensor_hooks()
        return choice._replace(epoch=state.POSTPONED) if is_postponed else choice

    def _settle(self, args: Arguments, backend: str, epoch: int) -> Choice:
        problem = self.problem(*args)
        parts = self.parts(problem, args)
        tasks = {role: Task(*part, problem if role == WHOLE else None) for role, part in parts.items()}
        for task in tasks.values() if backend == "triton" else ():
            if obstacle := task.operator.kernel_obstacle(task.problem):
                raise NoKernel(obstacle)
        if profile := current_profiling_run():
            if WHOLE in tasks:
                return Choice(self.baseline, "a profiling run", partial(profile.run, tasks[WHOLE]), backend)
            for role, task in tasks.items():
                profile.run(task, *parts[role][1])
            return Choice(self.baseline, "a profiling run", self.reference, backend)

        insistence = 'the backend is "triton"' if self.ours and backend == "triton" else self.needs_kernel(problem)
        verdicts = {role: verdict(task, insistence) for role, task in tasks.items()}
        eager = {role: each.name for role, each in verdicts.items()}
        replayed = {role: each.replay or each.name for role, each in verdicts.items()}
        reason = _reason(verdicts)
        if not (WHOLE in tasks or insistence or self._passes_pay(problem, tasks, verdicts)):
            eager, reason = dict.fromkeys(eager, self.baseline), host_cost.HOST_BOUND

        def whole_call(names: dict[str, str]) -> Candidate:
            if WHOLE not in names and set(names.values()) == {self.baseline}:
                return self.reference
            return self.assembled(problem, {role: tasks[role].candidates[name] for role, name in names.items()})

        name, run, replay = _joined(eager), whole_call(eager), None
        if replayed != eager:
            run, replay = partial(_eager_or_replayed, run, whole_call(replayed)), _joined(replayed)
        if verbosity() >= 3 and not is_rehearsing():
            run = partial(_logged, f"{tasks.get(WHOLE, self.name)}: runs {name}: {reason}", run)
        is_final = all(each.final for each in verdicts.values())
        return Choice(name, reason, run, backend, epoch if is_final else state.PROVISIONAL, replay)

    def _passes_pay(self, problem: P, tasks: dict[str, Task], verdicts: dict[str, Verdict]) -> bool:
        """No pass's own race can see what joining them in Python costs the host."""
        ours = [(tasks[role], each) for role, each in verdicts.items() if each.name != self.baseline]
        if not ours:
            return True
        saving = sum(task.operator.saving(task.problem) if each.saving is None else each.saving for task, each in ours)
        joining = host_cost.time_of(self.host_work(problem, ours[0][1].name))
        return host_cost.pays_eagerly(saving, joining + sum(task.host_time(each.name) for task, each in ours))

    def _fall_back(self, reason: str, excused: bool = False) -> Choice:
        def refuse(*args: Any) -> None:
            # Bad arguments come first, with PyTorch's own error. Copies keep running statistics still.
            self.reference(*(arg.clone() if isinstance(arg, Tensor) else arg for arg in args))
            raise NotImplementedError(f'the backend is "triton", but {self.name} has no kernel here: {reason}')

        backend = current_backend()
        refuses = backend == "triton" and self.ours and not (excused or self.is_optional)
        return Choice(self.baseline, reason, refuse if refuses else self.reference, backend)


def forecasting() -> AbstractContextManager[object]:
    """Around a rehearsal. Its choices end with it."""
    return setting(_forecasts, {})


def is_due(choice: Choice) -> bool:
    """Whether it is from another epoch or backend, and is to be made again now."""
    # A recomputation must save what its first run saved, which the latest choice is likeliest to do.
    if choice.backend != current_backend():
        return not backend_is_out_of_sight()
    if choice.epoch == state.POSTPONED and state.is_resting() and not has_saved_tensor_hooks():
        return False
    return choice.epoch != state.epoch and not in_backward() and not state.is_measuring()


def _joined(names: dict[str, str]) -> str:
    """One name if the roles agree. Otherwise the kernels' come first, so that the whole counts as a kernel."""
    if len(distinct := set(names.values())) == 1:
        return distinct.pop()
    ordered = sorted(names.items(), key=lambda each: not is_kernel(each[1]))
    return ", ".join(f"{name} for {role}" for role, name in ordered)


def _reason(verdicts: dict[str, Verdict]) -> str:
    if len(distinct := {each.reason for each in verdicts.values()}) == 1:
        return distinct.pop()
    return "; ".join(f"{role}: {each.reason}" for role, each in verdicts.items())


def _eager_or_replayed(eager: Candidate, replayed: Candidate, *args: Any) -> Any:
    return (replayed if is_replayed() else eager)(*args)


def _logged(message: str, run: Candidate, *args: Any) -> Any:
    log.say(3, message)
    return run(*args)
