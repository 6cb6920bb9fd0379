"""Finds the snippets of a page of the docs, and runs them as a reader would.

| Fence | What happens to it |
| --- | --- |
| `python` | Runs, in the page's one script |
| `python title="a.py"` | Is saved under that name, for a later `sh` block to run |
| `sh` | Runs, in the page's one shell. It may leave a server behind with `&` |
| `text` | Commands that need a cluster or a download, whose flags are checked; or what a program prints |
| `diff` | Its new imports are imported, and its new calls must fit our signatures |
| `json` | Is parsed |
| `mermaid` | Is a picture |
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import drivers

FENCED = re.compile(r"^( *)```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)
_SHELL = """
def _sh(block, shell=[]):
    import os, subprocess

    if not shell:
        ours, theirs = os.pipe()
        command = ["bash", "-e", "-o", "pipefail"]
        shell += subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs], bufsize=0), ours, theirs
        os.close(theirs)
    bash, ours, theirs = shell
    bash.stdin.write(f"trap 'echo $? >&{theirs}' EXIT\\n{{\\n{block}}} </dev/null\\necho ok >&{theirs}\\n".encode())
    assert os.read(ours, 16) == b"ok\\n", f"this block failed:\\n{block}"
"""


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    fence: str
    title: str | None
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def snippets_of(page):
    text = page.read_text()
    found = []
    for match in FENCED.finditer(text):
        fence, title = re.fullmatch(r'(.*?)(?: title="(.+)")?', match[2]).groups()
        line = text.count("\n", 0, match.start()) + 1
        found.append(Snippet(page, line, fence, title, textwrap.dedent(match[3])))
    return found


def _statement(snippet):
    if snippet.title:
        return f"__import__('pathlib').Path({snippet.title!r}).write_text({snippet.text!r})\n"
    return f"_sh({snippet.text!r})\n" if snippet.fence == "sh" else snippet.text


def run(snippets, folder):
    """Runs them in order, in a process group that is then ended. Returns the exit code and the output."""
    (folder / "page.py").write_text("\n\n".join([_SHELL, *map(_statement, snippets)]))
    # In a network of its own, a page may name any port, and start TensorFlow's server.
    prefix = drivers.loopback_only() if any(each.fence == "sh" for each in snippets) else []
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (folder / ".output").open("w+", errors="replace") as output:  # A server would hold a pipe open.
        page = subprocess.Popen(
            [*prefix, sys.executable, "page.py"],
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                page.wait(drivers.SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(page.pid, signal.SIGKILL)
        output.seek(0)
        return page.wait(), output.read()
