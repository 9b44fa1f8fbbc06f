"""The scripts of `commtrace completions`. That for bash is tried in bash."""

import pytest

from support import run

COMPLETE = """
source <(commtrace completions bash)
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
function=$(complete -p "$1" | sed -E 's/.*-F ([^ ]+).*/\\1/')
$function "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("commtrace do", "doctor"),
        ("commtrace export --red", "--redact"),
        ("commtrace export --format p", "perfetto pytorch"),
        ("commtrace replay --backend n", "nccl"),
        ("replay --backend n", "nccl"),
        ("replay --veri", "--verify"),
    ],
)
def test_bash_completes(typed, offered):
    assert run(["bash", "-c", COMPLETE, "bash", *typed.split()]).stdout.split() == offered.split()


@pytest.mark.parametrize(("shell", "opening"), [("zsh", "#compdef {}\n"), ("fish", "complete -c {} ")])
def test_other_shells_get_both_executables_or_one(shell, opening):
    for chosen in ([], ["commtrace"], ["replay"]):
        script = run(["commtrace", "completions", shell, *chosen]).stdout
        covered = [name for name in ("commtrace", "replay") if opening.format(name) in script]
        assert (covered, "hang-timeout" in script) == (chosen or ["commtrace", "replay"], True)
