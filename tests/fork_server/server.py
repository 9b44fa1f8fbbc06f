"""Imports torch once, and forks a process for each client.py that asks. It ends when its standard input does.

    python -u server.py LISTENING_DESCRIPTOR

Between the server and each job is a keeper, which makes the job behave as if the client were it. A signal to the client
goes to the job's process group, and the client then lasts until all the job's descendants have ended, as `commtrace
record` expects of its own. If the client is killed, so are they. Otherwise the client ends with the job's status.

The server never imports commtrace. Each job runs the installed .pth file, and then `import torch`, which finds the
module that is there. Two things differ from a new process: PRELOADED comes before the recorder's patches, and each
stack of the main thread ends in two frames of this file.
"""

import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import sysconfig
import tempfile
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

from client import circumstances, python_path

# Any optimizer imports torch._dynamo, which takes longer than torch itself.
PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "torch.distributed.tensor.parallel",
]
PR_SET_CHILD_SUBREAPER = 36
LONGEST_REQUEST = 1 << 20


def serve(listener):
    """Returns only in a keeper, with its client and what that asks for."""
    own = circumstances()
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        reap()
        request, descriptors, _, _ = socket.recv_fds(client, LONGEST_REQUEST, 4)
        if request and (fields := marshal.loads(request))[0] == own:
            usual = ["torch"] if "TESTS_ONLY_TORCH" in os.environ else PRELOADED
            for name in [*usual, *os.environ.get("TESTS_PRELOADED", "").split()]:
                importlib.import_module(name)
            gc.freeze()  # or each job's collector would copy every page
            if os.fork() == 0:
                listener.close()
                return client, descriptors, *fields[1:]
        client.close()
        for descriptor in descriptors:
            os.close(descriptor)
    reap()
    os._exit(0)


def reap():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def keep(client, job):
    wakes, waker = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker)
    status, was_signalled = None, False
    client.send(b"yes")
    while status is None or was_signalled:
        try:
            pid, ending = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            break
        if pid == job:
            status = os.waitstatus_to_exitcode(ending)
        elif pid == 0 and wakes in select.select([client, wakes], [], [])[0]:
            os.read(wakes, 4096)
        elif pid == 0:
            if not (number := client.recv(16)):
                raise ConnectionResetError
            was_signalled |= int(number) not in (signal.SIGUSR1, signal.SIGUSR2)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job, int(number))
    client.send(b"%d" % status)
    # To close with a signal unread would reset the connection before the client has the status.
    with contextlib.suppress(ConnectionError):
        while client.recv(16):
            pass


def kill_descendants():
    """The children of each one that is killed become this process's own."""
    while children := list(filter(is_child, Path("/proc").glob("[0-9]*"))):
        for child in children:
            os.kill(int(child.name), signal.SIGKILL)
        for child in children:
            os.waitpid(int(child.name), 0)


def is_child(process):
    with contextlib.suppress(OSError):
        return f"\nPPid:\t{os.getpid()}\n".encode() in (process / "status").read_bytes()
    return False


def fork_job(client, descriptors):
    """Returns only in the job."""
    os.setsid()  # Ctrl-C reaches the job through its client
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    if (job := os.fork()) == 0:
        os.setpgid(0, 0)
        client.close()
        *streams, folder = descriptors
        os.fchdir(folder)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for descriptor in descriptors:
        os.close(descriptor)
    if job:
        os.setpgid(job, job)
        try:
            keep(client, job)
        except ConnectionError:
            kill_descendants()
        os._exit(0)


class ImportedAgain:
    """Takes a module out of `sys.modules`, and is the finder and loader that puts it back."""

    def __init__(self, name):
        self.module = sys.modules.pop(name)
        self.spec = self.module.__spec__
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self) if name == self.spec.name else None

    def create_module(self, spec):
        return self.module

    def exec_module(self, module):
        module.__spec__ = self.spec
        sys.meta_path.remove(self)


def start_afresh(environment, first_folder):
    installed = [folder for folder in sys.path[1:] if folder not in python_path()]
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = [first_folder, *python_path(), *installed]
    tempfile.tempdir = None
    ImportedAgain("torch")
    exec(Path(sysconfig.get_path("purelib"), "commtrace-activate.pth").read_text(), {})
    importlib.import_module("torch")


def main():
    client, descriptors, arguments, environment = serve(socket.socket(fileno=int(sys.argv[1])))
    fork_job(client, descriptors)
    del sys.modules["client"]
    first, *rest = arguments
    start_afresh(environment, "" if first in ("-c", "-m") else str(Path(first).resolve().parent))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], vars(module))
    else:
        sys.argv, module.__file__ = arguments, os.path.abspath(first)
        exec(compile(Path(first).read_bytes(), module.__file__, "exec"), vars(module))


if __name__ == "__main__":
    main()
