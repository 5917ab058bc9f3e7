"""Running a stack's own `prepare` and `command`: make, ctest, cargo or any other."""

import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from patchstack.upstream import running
from patchstack.upstream.outcomes import DETAIL_CHARACTERS, SECONDS_PER_TEST, Outcome

# Many test commands compile the tests first. A test that does not compile has checked nothing.
_NOT_BUILT = re.compile(
    r"(?m)^(?:\S+:\d+:\d+: (?:fatal )?error\b.*"  # gcc, clang
    r"|.*(?:undefined reference to|undefined symbol:|Undefined symbols for|No rule to make target).*"
    r"|error(?:\[E\d+\]:|: could not compile).*"  # rustc
    r"|\S+\.go:\d+:\d+: .*|CMake Error.*|.*\[build failed\])$"
)
_NOTHING_RAN = re.compile(r"No tests were found!!!")  # ctest, which then exits with 0
_SKIPPED = 77  # as in Automake and Meson
_NOT_RUNNABLE = (126, 127)


def with_files(command: str, files: Sequence[str]) -> str:
    """The command with {files} and {names} filled in. Each path stays one word, whatever it holds."""
    paths = [f"./{file}" if file.startswith("-") else file for file in files]
    words = {"files": paths, "names": list(dict.fromkeys(PurePosixPath(file).stem for file in files))}
    return re.sub(r"(?<!\$)\{(files|names)\}", lambda match: shlex.join(words[match[1]]), command)


class Shell:
    """Runs commands, from any number of threads, and can end them all."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        self._running: set[subprocess.Popen[bytes]] = set()
        self._stopped = False

    def run(self, name: str, command: str, folder: Path) -> Outcome:
        """The whole command as one test."""
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
            log = Path(temporary, ".log")
            process = running.start_shell(command, folder, {"TMPDIR": temporary, **self.env}, log)
            self._running.add(process)
            try:
                code = process.wait(0 if self._stopped else SECONDS_PER_TEST)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                running.kill(process)
                self._running.discard(process)
            state, detail = _judge(code, log.read_text(errors="replace").replace(f"{folder}/", ""))
        return Outcome(name, state, time.monotonic() - started, detail)

    def stop(self) -> None:
        self._stopped = True
        for process in list(self._running):
            running.kill(process)


def _judge(code: int | None, output: str) -> tuple[str, str]:
    tail = output[-DETAIL_CHARACTERS:]
    if code is None:
        return "error", f"it did not end in {SECONDS_PER_TEST // 60} minutes\n{tail}"
    if code == 0:
        return ("error", f"it found no test\n{tail}") if _NOTHING_RAN.search(output) else ("passed", "")
    if code == _SKIPPED:
        return "skipped", output.strip().rpartition("\n")[2] or f"exit code {code}"
    if errors := _NOT_BUILT.findall(output):
        return "error", "\n".join([*errors[:20], "...", tail])
    if code in _NOT_RUNNABLE:
        return "error", f"{output.strip().rpartition(chr(10))[2]}\n{tail}"
    # A shell reports its child's death as 128 plus the signal's number.
    if (killed_by := -code if code < 0 else code - 128) in signal.valid_signals():
        # A kill from outside, as for lack of memory, says nothing about the code.
        state = "error" if killed_by in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT) else "crashed"
        return state, f"the process died: {signal.strsignal(killed_by)}\n{tail}"
    return "failed", f"exit code {code}\n{tail}"


def read_junit(report: Path, whole: Outcome) -> list[Outcome]:
    """An outcome for each test in the JUnit report that a command wrote. `whole` is the command's own outcome."""
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError) as error:
        cases, problem = [], str(error)
    else:
        problem = "it lists no test"
    if not cases:
        unread = Outcome(whole.id, "error", whole.seconds, f"no results in {report.name}: {problem}")
        return [unread if whole.state == "passed" else whole]
    outcomes = [_junit_case(case, whole.id) for case in cases]
    explained = whole.state == "passed" or any(one.state not in ("passed", "skipped") for one in outcomes)
    return outcomes if explained else [*outcomes, whole]


def _junit_case(case: ElementTree.Element, command: str) -> Outcome:
    name = "::".join(dict.fromkeys(filter(None, [command, case.get("classname"), case.get("name")])))
    seconds = float(took) if re.fullmatch(r"\d+(\.\d*)?", took := case.get("time", "")) else 0
    for tag, state in (("failure", "failed"), ("error", "error"), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            said = [found.get("message"), found.text, case.findtext("system-out", "")[-DETAIL_CHARACTERS:]]
            return Outcome(name, state, seconds, "\n".join(filter(None, said)))
    return Outcome(name, "skipped" if case.get("status") in ("notrun", "disabled") else "passed", seconds)
