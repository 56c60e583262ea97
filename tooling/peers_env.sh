#!/usr/bin/env bash
# Builds a virtual environment that holds this project, pytest and the real SpeechBrain. It is safe to run again.
set -euo pipefail

if [[ $# -eq 0 || -z $1 || $1 == -* ]]; then
    echo "usage: $0 DIR [extra pip arguments...]" >&2
    exit 2
fi
env=$1
shift
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ ! -f $env/pyvenv.cfg && -n $(ls -A "$env" 2>/dev/null) ]]; then
    echo "$env exists, and is not a virtual environment. Name a new folder." >&2
    exit 2
fi
"$env/bin/python" -m pip --version >/dev/null 2>&1 || "${PYTHON:-python3}" -m venv "$env"

# Compiling every module takes longer than the tests, which import few of them.
install() { "$env/bin/python" -m pip install --quiet --no-compile --constraint "$root/constraints.txt" "$@"; }
install torch
install --editable "$root" pytest pytest-timeout speechbrain==1.1.2 "$@"

# SpeechBrain imports torchaudio, whose compiled part loads only beside the CUDA build that it was made for.
# torchaudio runs without that part, and SpeechBrain's training does not use it.
"$env/bin/python" - <<'PYTHON'
import importlib.util
import pathlib
import subprocess
import sys

if subprocess.run([sys.executable, "-c", "import speechbrain"], capture_output=True).returncode:
    for library in pathlib.Path(importlib.util.find_spec("torchaudio").origin).parent.glob("lib/*.so"):
        library.rename(f"{library}.unused")
    import speechbrain
PYTHON
