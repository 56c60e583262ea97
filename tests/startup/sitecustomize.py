"""Python runs this at the start of a process that inherits the tests' PYTHONPATH, which conftest.py sets.

A short process spends much of its time in the garbage collector, which walks torch's objects again and again during
the import, and several times more at exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
