"""Telling the user of findings, and keeping a check that fails from harming the run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from brain_core.checks.check import Check, Seen
from brain_core.logs import logger
from brain_core.protocols import EventSink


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
    """The checks of one fit. One that raises an error is dropped."""

    def __init__(self, checks: Iterable[Check], findings: Findings) -> None:
        self.checks = list(checks)
        self._findings = findings
        self._listeners: dict[str, list[Check]] = {}

    def ask(self, event: str, *arguments: Any) -> list[tuple[Check, Any]]:
        """Send the event, and return each answer other than ``None`` with its check."""
        if event not in self._listeners:
            default = getattr(Check, event)
            self._listeners[event] = [each for each in self.checks if getattr(type(each), event) is not default]
        answers = []
        for check in self._listeners[event]:
            try:
                if (answer := getattr(check, event)(*arguments)) is not None:
                    answers.append((check, answer))
            except Exception:
                note_failure(check.name)
                self._listeners = {
                    name: [each for each in own if each is not check] for name, own in self._listeners.items()
                }
        return answers

    def tell(self, event: str, *arguments: Any) -> None:
        """Send the event, and report what is seen."""
        for check, seen in self.ask(event, *arguments):
            self._findings.add(check, seen)


def note_failure(name: str) -> None:
    """Log the error that is being handled. It is ours, or comes of a batch that we made up, so it is no warning."""
    logger.debug("The check %s could not be made.", name, exc_info=True, extra={"failed_check": name})
