"""``brain-core report``: one self-contained HTML page about one or more runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from brain_core.extras import check_extra
from brain_core.paths import URL_ADVICE, is_url
from brain_core.telemetry.report.runs import read_runs

__all__ = ["write_report"]


def write_report(runs: Sequence[Path], output: Path | None = None) -> Path:
    """Write the page about `runs`, each an output folder or its ``metrics.jsonl``, and return its path.

    `output` is the page or a folder for it; by default it is ``report.html`` in the first run's folder.
    """
    check_extra("matplotlib", "report")
    from brain_core.telemetry.report.page import render_page

    if not runs:
        raise ValueError("Name at least one run: an output folder that holds a metrics.jsonl.")
    if any(is_url(path) for path in (*runs, output or "")):
        raise ValueError(f"Each run, and the report itself, must be in {URL_ADVICE}.")
    if output is not None and Path(output).suffix == ".jsonl":
        raise ValueError(f"The report would overwrite {output}. Give it a name that ends in .html.")
    loaded = read_runs([Path(run) for run in runs])
    page = loaded[0].file.parent if output is None else Path(output)
    if page.is_dir():
        page /= "report.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    # A path or a message may hold a lone surrogate, which UTF-8 cannot.
    page.write_text(render_page(loaded), encoding="utf-8", errors="backslashreplace")
    return page
