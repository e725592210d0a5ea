"""Tab completes each program's arguments, in real bash and zsh on a terminal."""

import os
import re
import select
import shutil
import subprocess

import pytest

from harness.sidecar import BUILD, run

PROGRAMS = ("kvringd", "kvring-meta", "ipcctl", "kvring-bench")
# Control-T prints the line as it stands, and clears it.
SET_UP = {
    "bash": r"""bind -x '"\C-t": printf "\n<<%s>>\n" "$READLINE_LINE"; READLINE_LINE='""",
    "zsh": r"""
        show() { printf '\n<<%s>>\n' "$BUFFER"; BUFFER=; }
        zle -N show; bindkey -e; bindkey '^T' show
        fpath=($PWD/../functions $fpath); autoload -U compinit; compinit -u -D
    """,
}
# What is typed, with a Tab at each |, and the line that results.
LINES = {
    "ipcctl nam|": "ipcctl namespaces",
    "ipcctl --json --socket status hea|": "ipcctl --json --socket status health",
    "ipcctl --socket=a:b --json off hea|": "ipcctl --socket=a:b --json off health",
    "ipcctl status hea|": "ipcctl status hea",
    "ipcctl trace --sl|": "ipcctl trace --slower-than",
    "ipcctl status --sl|": "ipcctl status --sl",
    "ipcctl follow --a|n|": "ipcctl follow --annexes",
    "ipcctl erase ten|": "ipcctl erase tenant",
    "ipcctl erase tag ten|": "ipcctl erase tag ten",
    "ipcctl drain --to pe|": "ipcctl drain --to peers",
    "ipcctl record no|": r"ipcctl record notes\ of\ mine",
    "ipcctl why no|": "ipcctl why no",
    "ipcctl doctor --pool-s|": "ipcctl doctor --pool-size",
    "ipcctl report out -- --eviction l|": "ipcctl report out -- --eviction lru",
    "kvringd --ssd-io=th|": "kvringd --ssd-io=threads",
    "kvringd --log-format=|j|": "kvringd --log-format=json",
    "kvringd --lock-memory of|": "kvringd --lock-memory off",
    "kvringd --lock-memory --evi|": "kvringd --lock-memory --eviction",
    "kvringd --huge-pages=of|": "kvringd --huge-pages=off",
    "kvringd --pool-size no|": "kvringd --pool-size no",
    "kvringd --pool-file=no|": r"kvringd --pool-file=notes\ of\ mine",
    "kvringd --ssd-dir n|": "kvringd --ssd-dir nvme/",
    "kvringd --listen [::1]:7 --ssd-dir=n|": "kvringd --listen [::1]:7 --ssd-dir=nvme/",
    "kvring-meta --encryption r|": "kvring-meta --encryption required",
    "kvring-meta --completion z|": "kvring-meta --completion zsh",
    "kvring-bench many|": "kvring-bench many-peers",
    "kvring-bench size --pl|no|": r"kvring-bench size --plot notes\ of\ mine",
    "kvring-bench ipc --pl|": "kvring-bench ipc --pl",
    "~/bin/ipcctl nam|": "~/bin/ipcctl namespaces",
}


def read_until(terminal, pattern):
    seen = b""
    while not (found := re.search(pattern, seen)):
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096)
    return found


@pytest.mark.parametrize(
    ("shell", "is_sourced"), [("bash", True), ("zsh", True), ("zsh", False)], ids=str
)
def test_tab_completes_commands_flags_values_and_files(folder, shell, is_sourced):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (folder / "work/nvme").mkdir(parents=True)
    (folder / "work/notes of mine").touch()
    (folder / "bin").symlink_to(BUILD / "bin")
    (folder / "functions").mkdir()
    lines = [SET_UP[shell], "PS1='ready> '"]
    for program in PROGRAMS:
        if is_sourced:
            lines.append(f"source <({program} --completion {shell})")
        else:
            script = run(program, f"--completion={shell}").stdout
            (folder / f"functions/_{program}").write_text(script)
    (folder / f".{shell}rc").write_text("\n".join(lines))
    flags = ["--noglobalrcs"] if shell == "zsh" else ["--rcfile", folder / ".bashrc"]
    env = {"PATH": f"{BUILD}/bin:{os.environ['PATH']}", "HOME": folder, "TERM": "vt100"}
    ours, theirs = os.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", shell, *flags, "-i"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        cwd=folder / "work",
        env=env | {"INPUTRC": os.devnull},
    ) as process:
        try:
            read_until(ours, b"ready> ")
            completed = {}
            for typed in LINES:
                os.write(ours, typed.replace("|", "\t").encode() + b"\x14")
                completed[typed] = read_until(ours, b"<<(.*)>>")[1].decode().rstrip()
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert completed == LINES


def offered(program, *words):
    return {line.split(":")[0] for line in run(program, "--complete", *words).stdout.splitlines()}


@pytest.mark.parametrize("program", PROGRAMS)
def test_all_that_help_lists_is_offered(program):
    usage, options = run(program, "--help").stdout.split("\nOptions:\n")
    commands = set(re.findall(r"^  ([a-z-]+) ", usage, re.M))
    assert offered(program, "--") == set(re.findall(r"^  (--\S+)", options, re.M))
    if commands:
        assert offered(program, "") == commands
        named = re.findall(r"^      ([a-z, -]+): ", options, re.M)
        assert {name for names in named for name in names.split(", ")} <= commands


def test_an_unknown_shell_is_refused_by_name():
    for words, message in [(["fish"], "'fish' is not one of bash|zsh"), ([], "needs a value")]:
        result = run("ipcctl", "--completion", *words)
        assert (result.returncode, result.stdout, message in result.stderr) == (2, "", True)
