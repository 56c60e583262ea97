"""``python -m brain_core`` is the ``brain-core`` command."""

from brain_core.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
