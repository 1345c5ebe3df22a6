"""An operator whose call is several problems, each with its own winner."""

from abc import abstractmethod
from typing import Any, TypeVar

from hotops.tuner import state
from hotops.tuner.arguments import Arguments, Candidate
from hotops.tuner.operator import PYTORCH, Choice, Operator
from hotops.tuner.survey import current_survey
from hotops.tuner.task import is_kernel

P = TypeVar("P")

Parts = dict[str, tuple[Operator[Any], Arguments]]


class Composite(Operator[P]):
    """It is never tuned or stored itself. All its parts are chosen at the call, so backward chooses nothing."""

    @abstractmethod
    def parts(self, problem: P, args: Arguments) -> Parts:
        """By role, each with arguments like those that it will get."""

    @abstractmethod
    def assembled(self, problem: P, runs: dict[str, Candidate]) -> Candidate:
        """The whole call, from a candidate for each role."""

    @abstractmethod
    def candidates_by_role(self, problem: P) -> dict[str, dict[str, Candidate]]: ...

    def candidates(self, problem: P) -> dict[str, Candidate]:
        """For tests and benchmarks: under each name, every part's candidate of that name, or else its default."""
        offers = self.candidates_by_role(problem)
        names = dict.fromkeys(name for offer in offers.values() for name in offer if is_kernel(name))
        runs = {
            name: {role: offer.get(name, next(iter(offer.values()))) for role, offer in offers.items()}
            for name in names
        }
        return {name: self.assembled(problem, each) for name, each in runs.items()} | {PYTORCH: self.stock}

    def _settle(self, args: Arguments, backend: str, epoch: int) -> Choice:
        problem = self.problem(*args)
        parts = self.parts(problem, args)
        if current_survey():
            for operator, own in parts.values():
                operator(*own)
            return Choice(PYTORCH, "a survey", self.stock, backend)

        choices = {role: operator.choose(own) for role, (operator, own) in parts.items()}
        names = sorted({choice.name for choice in choices.values()}, key=lambda name: (not is_kernel(name), name))
        if len({choice[:2] for choice in choices.values()}) == 1:
            reason = next(iter(choices.values())).reason
        else:
            reason = "; ".join(f"{role}: {choice.name}, {choice.reason}" for role, choice in choices.items())
        epoch = epoch if all(choice.epoch == epoch for choice in choices.values()) else state.PROVISIONAL

        def whole(mode: int) -> Candidate:
            runs = {role: each.by_mode[mode] if each.by_mode else each.run for role, each in choices.items()}
            is_stock = all(run == parts[role][0].stock for role, run in runs.items())
            return self.stock if is_stock else self.assembled(problem, runs)

        choice = Choice("+".join(names), reason, whole(0), backend, epoch)
        return choice.captured_as(whole(1)) if any(each.by_mode for each in choices.values()) else choice
