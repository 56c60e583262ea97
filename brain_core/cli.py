"""The ``brain-core`` command."""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from brain_core.checkpoints.errors import CheckpointError
from brain_core.config.scaffold import write_project


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status: 2 for a user's mistake."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ValueError, OSError, ImportError, CheckpointError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="brain-core", description="Start, inspect and export training runs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    new = commands.add_parser("new", help="write a small training script and its hparams file")
    new.add_argument("folder", type=Path, metavar="DIR", help="where to write them; nothing is overwritten")
    new.set_defaults(run=_new)

    report = commands.add_parser("report", help="draw one or more runs in an HTML page")
    report.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's output folder")
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write the page")
    report.set_defaults(run=_report)

    inspect = commands.add_parser("inspect", help="show the state and the checkpoints of one or more runs")
    inspect.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's output or checkpoint folder")
    inspect.set_defaults(run=_inspect)

    export = commands.add_parser("export", help="write one module's best weights, for a program without brain_core")
    export.add_argument("folder", type=Path, metavar="RUN", help="a run's folder, or one checkpoint")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .safetensors or .pt file")
    export.add_argument("--name", help="the module, if the run has several")
    key = export.add_mutually_exclusive_group()
    key.add_argument("--min_key", metavar="KEY", help="take the checkpoint with the lowest; by default, the run's key")
    key.add_argument("--max_key", metavar="KEY", help="take the checkpoint with the highest")
    export.set_defaults(run=_export)

    replay = commands.add_parser("replay", help="run the failing step of an incident again")
    replay.add_argument("bundle", type=Path, metavar="INCIDENT", help="the incident that a run saved")
    replay.add_argument("secrets", nargs=argparse.REMAINDER, metavar="--KEY VALUE", help="the run's secret flags")
    replay.set_defaults(run=_replay)
    return parser


def _new(arguments: argparse.Namespace) -> int:
    paths = [str(path) for path in write_project(arguments.folder)]
    # This interpreter has brain_core, whereas `python` may be another one.
    command = [sys.executable, *(f"./{path}" if path.startswith("-") else path for path in paths)]
    quoted = subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
    print(f"Wrote {' and '.join(paths)}. After a change, add --debug to look for silent mistakes.")
    print(f"Train with:\n\n    {quoted}")
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from brain_core.telemetry.report import write_report

    print(write_report(arguments.runs, arguments.output))
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    from brain_core.shipping.inspection import describe_run

    print("\n\n".join(map(describe_run, arguments.runs)))
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from brain_core.shipping.files import export

    print(export(arguments.folder, arguments.output, arguments.name, arguments.min_key, arguments.max_key))
    return 0


def _replay(arguments: argparse.Namespace) -> int:
    from brain_core.recovery.replay import replay

    return replay(arguments.bundle, arguments.secrets)
