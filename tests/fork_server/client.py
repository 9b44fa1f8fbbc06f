"""Stands for a Python process that the fork server runs: it passes signals on to it, and ends as it does.

    python -S client.py (SCRIPT | -m MODULE | -c CODE) [ARGUMENT...]

TESTS_FORK_SERVER is the server's socket. Where a fork would differ from a new process, as under LD_PRELOAD, a limit or
a namespace, it becomes that new process.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
READ_AT_IMPORT = ("LD_", "PYTHON", "TORCH", "PYTORCH", "CUDA", "OMP_", "MKL_", "MALLOC_")
READ_LATER = ("PYTHONPATH", "TORCHELASTIC_", "TORCH_NCCL_", "TORCH_FR_")
INHERITED = ("Umask", "Uid", "Gid", "SigBlk", "Cpus_allowed:")


def python_path():
    return [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]


def circumstances():
    """All that this process has inherited and that a fork of another cannot take on."""
    with open("/proc/self/status") as status, open("/proc/self/limits") as limits:
        lines = [line for line in status if line.startswith(INHERITED)] + list(limits)
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "user", "uts")]
    names = [name for name in os.environ if name.startswith(READ_AT_IMPORT) and not name.startswith(READ_LATER)]
    early = [f"{folder}/{name}" for folder in python_path() for name in ("sitecustomize.py", "torch", "torch.py")]
    variables = {name: os.environ[name] for name in names}
    ignored = [signal.getsignal(number) == signal.SIG_IGN for number in PASSED_ON]
    python = os.path.dirname(sys.executable)  # where it is both python and python3
    return [python, os.isatty(0), ignored, lines, namespaces, variables, list(filter(os.path.exists, early))]


def is_accepted(server, arguments):
    try:
        server.connect(os.environ["TESTS_FORK_SERVER"])
    except (KeyError, FileNotFoundError, PermissionError):  # another environment, mount or user
        return False
    request = marshal.dumps((circumstances(), arguments, dict(os.environ)))
    socket.send_fds(server, [request], [0, 1, 2, os.open(".", os.O_PATH)])
    return server.recv(16) == b"yes"


def main():
    arguments = sys.argv[1:]
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if not is_accepted(server, arguments):
        os.execv(sys.executable, [sys.executable, "-u", *arguments])

    def pass_on(number, _):
        with contextlib.suppress(BrokenPipeError):
            server.send(b"%d" % number)

    for number in PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    status = int(server.recv(16))
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
