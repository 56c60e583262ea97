"""Bounds on a hparams document, far above real use, so that a runaway one is refused at once."""

MAX_BYTES = 256 * 1024  # of a file with all that it includes, and of the text that references compose
MAX_VALUES = 10_000  # keys and values as written or merged; and again, those that references make
MAX_EXPANDED = 1_000_000  # values, counting a shared one wherever an alias or a reference shows it
MAX_DEPTH = 50  # levels of nesting, includes among them
MAX_CHAIN = 100  # references and levels that wait for one another
MAX_BITS = 4096  # of a whole number that arithmetic gives
