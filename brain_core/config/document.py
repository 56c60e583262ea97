"""A hparams file with its overrides: resolved and checked in full, with no object built yet."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from brain_core.computed import note_computed
from brain_core.config.building import Builder, apply_now
from brain_core.config.callables import check_call
from brain_core.config.doubts import warn_of_slips
from brain_core.config.environment import refuse_unset_variables
from brain_core.config.errors import HparamsError
from brain_core.config.nodes import PLACEHOLDER, SECRET, Node
from brain_core.config.references import Resolver
from brain_core.config.values import YES_AND_NO
from brain_core.config.withholding import Withholding, remember_secrets
from brain_core.logs import logger
from brain_core.options import OPTION_FIELDS, OptionError, read_option
from brain_core.redaction import remember, withhold
from brain_core.rng import seed_everything


class Document:
    """Resolves and checks ``written``, the parsed file with its overrides in place.

    Attributes:
        root: The resolved document.
        withholding: What a record of it leaves out.
    """

    def __init__(self, written: Node) -> None:
        remember_secrets(written)
        _refuse_placeholders(written)
        refuse_unset_variables(written)
        _refuse_yes_and_no(written)
        warn_of_slips(written)
        resolver = Resolver(written, apply_now)
        if "seed" in written.children:  # !applyref: may draw random numbers.
            _seed(resolver.resolve(written.children["seed"]))
        self.root = resolver.resolve(written)
        for node in self.root.walk():
            check_call(node)
        folder = self.root.children.get("output_folder")
        if folder and type(folder.value) is int:  # as from `!ref <seed>`
            self.root.children["output_folder"] = folder.holding(str(folder.value))
        self.withholding = Withholding(self.root, resolver.sources)
        self._sources = resolver.sources
        self._builder = Builder()

    def run_options(self, names: Iterable[str] = OPTION_FIELDS, *, build: bool = True) -> dict[str, Any]:
        """Validate the run options that the document sets. One that is an object is built, or passed over."""
        options = {}
        for name in names:
            node = self.root.children.get(name)
            if node and (build or node.is_scalar):
                try:
                    options[name] = read_option(name, self._builder.build(node))
                except OptionError as error:
                    raise HparamsError(f"{node.origin}: {error}") from None
        return options

    def build(self) -> dict[str, Any]:
        """Build the objects in the order of the file. Keys that start with ``__`` are built, then dropped."""
        seed = self.root.children.get("seed")
        if seed and not _seed(seed) and seed.is_scalar and seed.value is not None:
            logger.warning("%s: %r is not a whole number, so nothing is seeded with it.", seed.where, seed.value)
        hparams = self._builder.build(self.root)
        self._note_origins(hparams)
        return {name: value for name, value in hparams.items() if not name.startswith("__")}

    def _note_origins(self, hparams: dict[str, Any]) -> None:
        """The Brain gets only values, so tell the process which are not to be recorded, and which came from calls."""
        for place in self.withholding.withheld:
            if place.path:
                value = self._builder.build(place.node)  # It is built already.
                remember(place.name, value)
                withhold(place.name, value)
                withhold(str(place.key), value)
        computed = {node for node in self.root.walk() if node.tag.startswith("!apply:")}
        for result, (formula, operands) in self._sources.items():
            if formula.tag != "!ref" or any(not computed.isdisjoint(each.walk()) for each in operands.values()):
                computed.update(result.walk())
        for name, node in self.root.children.items():
            if not computed.isdisjoint(node.walk()):
                note_computed(name, hparams[name])


def _seed(node: Node) -> bool:
    """Seed every generator if the node is a whole number, and return whether it is. A sweep may give 3.0."""
    if not (node.is_scalar and type(node.value) in (int, float) and node.value % 1 == 0):
        return False
    try:
        seed_everything(int(node.value))
    except ValueError as error:
        raise HparamsError(f"{node.origin}: {error}") from None
    return True


def _refuse_placeholders(root: Node) -> None:
    unset = [node for node in root.walk() if node.tag == PLACEHOLDER]
    if unset:
        places = "; ".join(node.where for node in unset)
        flags = " ".join(f"--{node.key} VALUE" for node in unset)
        is_record = any(node.value == SECRET for node in unset)
        cause = "a run's record holds no secrets" if is_record else "!PLACEHOLDER must be given a value"
        raise HparamsError(f"{places}: {cause}. Add {flags}.")


def _refuse_yes_and_no(root: Node) -> None:
    """HyperPyYAML reads `no` as text, which is true to Python; other YAML readers make it false."""

    def is_ambiguous(node: Node) -> bool:
        return (node.spelling or "").lower() in YES_AND_NO

    for parent in root.walk():
        nodes = parent.children.values()
        if parent.is_container and isinstance(parent.value, list):
            words = [node for node in nodes if isinstance(node.value, str) and not is_ambiguous(node)]
            if words:  # as in [yes, no, up, down]
                continue
        for node in filter(is_ambiguous, nodes):
            truth = str(YES_AND_NO[node.value.lower()]).lower()
            raise node.error(
                f'{node.value} could be a truth value or a word. Write {truth}, or "{node.value}" with the quotes.'
            )
