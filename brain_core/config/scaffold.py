"""Write a new project: the files of ``template``, which run as they are."""

from importlib import resources
from pathlib import Path

from brain_core.paths import URL_ADVICE, is_url

_FILES = ("train.py", "hparams.yaml")


def write_project(folder: Path) -> list[Path]:
    """Write the script and its hparams file, and return their paths. Nothing is ever overwritten."""
    if is_url(folder):
        raise ValueError(f"A new project needs {URL_ADVICE}.")
    paths = [folder / name for name in _FILES]
    for path in paths:
        if path.exists() or path.is_symlink():
            raise FileExistsError(f"{path} exists already, so nothing was written. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    template = resources.files("brain_core.config.template")
    for path in paths:
        with path.open("xb") as file:
            file.write(template.joinpath(path.name).read_bytes())
    return paths
