"""Tries each new grammar in a process that may die of it.

llguidance's limits do not cover all of its compiler: a long chain of references overflows the
stack, and a short pattern can take 80 MiB. What compiles here, with little of either, is safe in
the engine.
"""

import hashlib
import json
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

_MEMORY_BYTES = 8 << 20
_STACK_BYTES = 1 << 20
_PROCESSOR_S = 0.25
_REMEMBERED = 1024
# It imports nothing of brim's, and ends when its input does.
_PROGRAM = f"""
import json, resource, signal, sys
from llguidance import LLMatcher, LLParserLimits

limits = LLParserLimits(**json.loads(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux":
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + {_MEMORY_BYTES},) * 2)
    resource.setrlimit(resource.RLIMIT_STACK, ({_STACK_BYTES},) * 2)
for grammar in sys.stdin:
    signal.setitimer(signal.ITIMER_PROF, {_PROCESSOR_S})
    failed, why = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    print(why[0].splitlines()[0][:500] if failed else "", flush=True)
"""


class Checker:
    """The process starts with the first grammar. Any thread may call."""

    def __init__(self, limits: dict[str, int]) -> None:
        self._command = [sys.executable, "-P", "-Xutf8", "-c", _PROGRAM, json.dumps(limits)]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._good: dict[bytes, None] = {}  # digests, oldest first

    def fault(self, grammar: str) -> str:
        """Why this grammar, which is one line, cannot be used; or nothing."""
        line = f"{grammar}\n".encode()
        if (digest := hashlib.sha256(line).digest()) in self._good:
            return ""
        with self._lock:
            if not (fault := self._ask(line)):
                self._good[digest] = None
                if len(self._good) > _REMEMBERED:
                    del self._good[next(iter(self._good))]
        return fault

    def _ask(self, line: bytes) -> str:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,  # so that Ctrl-C does not reach it
            )
            self._end = weakref.finalize(self, _end, self._process)
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(line)
            self._process.stdin.flush()
        if answer := self._process.stdout.readline():
            return answer.decode().strip()
        self._end()
        return "it is too deeply nested, or takes too much memory or time to compile"


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
