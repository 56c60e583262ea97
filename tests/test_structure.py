"""The rules of docs/architecture.md, held against the source."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import brain_core
from brain_core import (
    Callback,
    Checkpointer,
    FlopsMonitor,
    Guard,
    NoiseScaleMonitor,
    ParameterMonitor,
    Rollback,
    Stage,
    TimerMonitor,
    TrainingDiverged,
)
from tests.inside import private, shadowed_methods
from tests.tasks import Regressor, loader, make_batches, make_brain, with_fault

PACKAGE = Path(brain_core.__file__).parent
# Every other top-level file is a base file, in the first layer.
LAYERS = [
    {"distributed"},
    {"data", "guards", "checkpoints"},
    {"state", "migrations"},
    {"update"},
    {"context"},
    {"resume"},
    {"runner"},
    {"telemetry", "recovery", "callbacks"},
    {"checks", "interop", "shipping"},
    {"runtime"},
    {"inner_fits", "prediction"},
    {"brain"},
]
OF_PYTHON = {"_current_frames", "_exit", "_fields", "_make", "_replace"}  # Public, in spite of the underscore.
OF_PYTHON |= {"_register_atexit"}  # Private, and the only hook that runs before Python's thread pools close.
BESIDE = {"config", "cli", "__main__", "__init__"}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {module_name(path): path.read_text() for path in PACKAGE.rglob("*.py") if "template" not in path.parts}


def imports_in(source):
    """The package's modules that the source imports anywhere: in a function too, or only for a type."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    inside = (name.removeprefix("brain_core.") for name in names if name.startswith("brain_core."))
    return {name if name in SOURCES else name.rpartition(".")[0] or "__init__" for name in inside}


def may_import(importer, imported):
    importer, imported = (name.partition(".")[0] for name in (importer, imported))

    def layer(name):
        return next((number for number, members in enumerate(LAYERS, 1) if name in members), 0)

    if imported == "interop":
        return importer in ("brain", "runtime", "interop")
    if importer == imported or importer in BESIDE:
        return True
    return imported not in BESIDE and (layer(imported) < layer(importer) or layer(importer) == layer(imported) == 0)


def test_a_layer_imports_only_from_those_above_it():
    edges = [(name, other) for name, source in SOURCES.items() for other in imports_in(source)]
    assert ("update.updater", "guards.panel") in edges
    assert [edge for edge in edges if not may_import(*edge)] == []


def test_every_folder_has_a_layer():
    assert {name.partition(".")[0] for name in SOURCES if "." in name} <= BESIDE.union(*LAYERS)


def test_no_files_import_each_other_in_a_circle():
    graph = {name: imports_in(source) for name, source in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize(
    ("importer", "source"),
    [
        ("data.feed", "if TYPE_CHECKING:\n    from brain_core.state.run import RunState"),
        ("data.feed", "def late():\n    import brain_core.checkpoints.store"),
        ("rng", "from brain_core.distributed import mesh"),
        ("cli", "from brain_core.interop import loaders"),
        ("update.driver", "from brain_core import Brain"),
    ],
)
def test_a_breach_of_the_layers_is_seen(importer, source):
    assert [may_import(importer, other) for other in imports_in(source)] == [False]


def test_no_part_holds_an_untyped_brain_or_reaches_into_it():
    pattern = re.compile(r"\b(brain|run|task): Any\b|\b(brain|run|task)\._|_Brain__")
    assert [name for name, source in SOURCES.items() if pattern.search(source)] == ["brain", "state.discovery"]
    assert ": Any" not in "".join(match.group() for match in pattern.finditer(SOURCES["brain"]))
    assert [match.group() for match in pattern.finditer(SOURCES["state.discovery"])] == ["_Brain__"]  # To pass by.


def private_calls(source):
    """The private methods that the source calls on anything but ``self``, ``cls`` or ``super()``."""
    calls = (node.func for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    methods = (each for each in calls if isinstance(each, ast.Attribute) and re.fullmatch(r"_[^_]\w*", each.attr))
    return {each.attr for each in methods if ast.unparse(each.value) not in ("self", "cls", "super()")}


def test_no_class_calls_a_private_method_of_another():
    assert private_calls("self._own()\nself._part._hidden()") == {"_hidden"}
    found = {name: private_calls(source) - OF_PYTHON for name, source in SOURCES.items()}
    assert {name: calls for name, calls in found.items() if calls and name != "torch_private"} == {}


def test_the_brain_imports_few_of_our_files():
    assert len(imports_in(SOURCES["brain"])) <= 22


def test_no_part_is_swapped_while_the_run_goes_on(tmp_path):
    def parts(brain):
        runtime = private(brain, "runtime")
        holders = (runtime, runtime.context.driver, runtime.context.driver.updater)
        found = {(type(each), name): part for each in holders for name, part in vars(each).items()}
        return {key: id(part) for key, part in found.items() if key in first or not first if is_part(part)}

    def is_part(value):
        return type(value).__module__.startswith("brain_core.")

    class Looking(Regressor):
        def compute_forward(self, batch, stage):  # In training, validation, reruns and the inner fit.
            seen.append(parts(self))
            return super().compute_forward(batch, stage)

        def on_stage_start(self, stage, epoch=None):
            if stage is Stage.TRAIN and epoch == 0:
                self.fit([7], loader(make_batches(1)))

    first, seen = {}, []
    brain = make_brain(cls=Looking, checkpointer=Checkpointer(tmp_path), salvage=True, nonfinite_patience=0)
    first = parts(brain)
    batches = make_batches(3)
    batches[1:] = with_fault(batches[1], "nan input"), with_fault(batches[2], "inf loss")
    with pytest.raises(TrainingDiverged):
        brain.fit(range(1), loader(batches))
    assert len(first) > 20 and len(seen) > 5
    assert [each for each in seen if each != first] == []


def test_stored_data_does_not_depend_on_the_names_of_our_classes():
    public = [getattr(brain_core, name) for name in brain_core.__all__]
    stored = [each for each in public if isinstance(each, type) and issubclass(each, Guard | Callback)]
    stateful = [each for each in stored if "state_dict" in vars(each) and each is not Guard]
    keys = {vars(each).get("storage_key") for each in stateful}
    assert keys == {"DivergenceGuard", "ScaleGuard", "SpikeGuard", "StatisticsGuard", "EMA", "EarlyStopping", "Freeze"}


def private_names(source):
    """Those that the source defines, and those that it takes from some other object or library."""
    defined, taken = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                defined.add(name)
            case ast.Attribute(attr=name):
                taken.add(name)
            case ast.ImportFrom(module=module, names=names) if module.startswith("torch"):
                taken |= {*module.split("."), *(alias.name for alias in names)}
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(name), *_]):
                taken.add(name)
    return defined, {name for name in taken if re.fullmatch(r"_[^_]\w*", name)}


def test_the_private_names_of_torch_are_in_one_file():
    names = {name: private_names(source) for name, source in SOURCES.items()}
    ours = set().union(*(defined for name, (defined, _) in names.items() if name != "torch_private"))
    assert {"_foreach_norm", "_buffers", "_python_dispatch"} <= names["torch_private"][1] - ours
    foreign = set().union(*(taken - ours for name, (_, taken) in names.items() if name != "torch_private"))
    not_torchs = {*OF_PYTHON, "_speechbrain_recovery_skip_to"}
    assert foreign == not_torchs - ours


def test_only_the_users_own_methods_are_ever_intercepted(tmp_path):
    class Looking(Regressor):
        def compute_forward(self, batch, stage):  # The rerun of a failed step comes here too.
            seen.update(shadowed_methods(self))
            return super().compute_forward(batch, stage)

    seen = set()
    monitors = [TimerMonitor(), FlopsMonitor(), NoiseScaleMonitor(), ParameterMonitor()]
    brain = make_brain(
        cls=Looking, checkpointer=Checkpointer(tmp_path), monitors=monitors, recovery=Rollback(max_tries=1)
    )
    with pytest.raises(TrainingDiverged, match="first appear in the input"):
        brain.fit(range(1), loader([with_fault(batch, "nan input") for batch in make_batches(9)]))
    assert seen == {"Looking.compute_forward", "Looking.compute_objectives"}
    assert shadowed_methods(brain) == []


def test_a_subclass_keeps_its_own_private_names():
    names = ["_state", "_driver", "_metrics", "_options", "_callbacks", "_mesh", "_step", "_train", "_evaluate"]
    brain = make_brain(cls=type("Own", (Regressor,), dict.fromkeys(names, "mine")))
    brain.fit(range(1), loader(make_batches(2)), loader(make_batches(1)))
    assert brain.optimizer_step == 2
    assert {getattr(brain, name) for name in names} == {"mine"}
