"""Failures that users can act on. Each carries the exit code of its kind."""

FREE_SPACE = "Free some space here, in TMPDIR or in PATCHSTACK_CACHE_DIR, then run the command again."


class PatchstackError(Exception):
    """Bad input or environment: `problem` says what and where, `hint` what to run next."""

    exit_code = 2

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint


class CheckFailed(PatchstackError):
    """The work ran, and its result is wrong."""

    exit_code = 1


class Conflict(PatchstackError):
    """A merge needs a person."""

    exit_code = 3
