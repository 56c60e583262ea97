"""Telling the user of findings, and keeping a check that fails from harming the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec

from brain_core.checks.check import Check, Seen
from brain_core.logs import logger
from brain_core.protocols import EventSink

P = ParamSpec("P")


class Findings:
    """One Brain's findings. Each is logged and recorded once."""

    def __init__(self, event: EventSink) -> None:
        self._event = event
        self._seen: dict[str, str] = {}

    def add(self, check: Check, seen: Seen) -> None:
        """Report what the check has seen, if anything."""
        if seen is None or check.name in self._seen:
            return
        self._seen[check.name] = seen
        message = f"{seen} {check.cost} {check.fix}"
        silencing = f'If it is intended, put Checks(ignore=["{check.name}"]) under checks in hparams.'
        logger.warning(f"Possible mistake ({check.name}): {message} {silencing}", extra={"finding": check.name})
        self._event("finding", message, name=check.name)

    def repeat(self) -> None:
        """List them again, since their warnings have long scrolled away."""
        if self._seen:
            lines = [f"  {name}: {seen}" for name, seen in self._seen.items()]
            logger.warning("\n".join(["Possible mistakes in this run, each explained further up:", *lines]))


class Panel:
    """The checks of one fit. An event is a method of :class:`Check`. A check that raises an error is dropped."""

    def __init__(self, checks: Iterable[Check], findings: Findings) -> None:
        self._checks = list(checks)
        self._findings = findings
        self._listeners: dict[str, list[Check]] = {}

    def ask(self, event: Callable[Concatenate[Check, P], Seen], *args: P.args, **kwargs: P.kwargs) -> dict[Check, str]:
        """Send the event, and return what each check has seen."""
        name = event.__name__
        if name not in self._listeners:
            self._listeners[name] = [each for each in self._checks if getattr(type(each), name) is not event]
        answers = {}
        for check in self._listeners[name]:
            try:
                if (seen := getattr(check, name)(*args, **kwargs)) is not None:
                    answers[check] = seen
            except Exception:
                note_failure(check.name)
                self._checks.remove(check)
                self._listeners = {}
        return answers

    def tell(self, event: Callable[Concatenate[Check, P], Seen], *args: P.args, **kwargs: P.kwargs) -> None:
        """Send the event, and report what is seen."""
        for check, seen in self.ask(event, *args, **kwargs).items():
            self._findings.add(check, seen)


def note_failure(name: str) -> None:
    """Log the error that is being handled. It is ours, or comes of a batch that we made up, so it is no warning."""
    logger.debug("The check %s could not be made.", name, exc_info=True, extra={"failed_check": name})
