"""How long work says what it is doing. Operations log here; only the command line shows it."""

import logging

log = logging.getLogger("patchstack")
