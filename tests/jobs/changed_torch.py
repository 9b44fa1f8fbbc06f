"""Records one healthy job of two ranks many times, each with one name changed that the recorder leans on.

python changed_torch.py FOLDER

Each case's shards go to FOLDER/HOOK-CHANGE-NAME. The names are those in the recorder's source that it looks up in a
run, and all that it patches. A renamed one stays as it is for torch and the job, as after a real rename.
"""

import ast
import inspect
import os
import signal
import sys
import traceback
import types
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed._symmetric_memory as symmetric
from torch.distributed import distributed_c10d as c10d

import commtrace
from commtrace import _native, _patches
from commtrace._settings import Settings
from ports import reserve_port

PACKAGE = Path(commtrace.__file__).parent
MODULES = [torch._C, torch._C._dynamo.eval_frame, torch.autograd, torch.autograd.graph, dist, c10d]
MODULES += [sys.modules["torch.distributed.rendezvous"], sys.modules["torch.optim.optimizer"]]
CLASSES = [dist.ProcessGroup, dist.Work, dist.Reducer, torch._C.Future, torch.library.Library, torch._ops.OpOverload]
CLASSES += [torch._C.DispatchKeySet, torch.autograd.Variable, torch.UntypedStorage, torch.cuda.Stream, symmetric.Work]
# A rank whose peer has failed in the rendezvous would wait for minutes. The first may also run the self-test.
PATIENCE_S = 150
UNDOCUMENTED = ("unbox", "redispatch", "raw_repr", "set_code_exec_strategy", "register_optimizer_step_post_hook")


def job(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    pair, peer = dist.new_group([0, 1]), 1 - rank
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    sums = [torch.ones(3) for _ in range(5)]
    works = [dist.all_reduce(tensor, group=pair, async_op=True) for tensor in sums]
    works[0].wait()
    works[1].get_future().wait()
    assert works[2].get_future().then(lambda _: 7).wait() == 7
    torch.futures.collect_all([works[3].get_future()]).wait()
    while not works[4].is_completed():
        pass
    sums.append(functional.all_reduce(torch.ones(3), "sum", pair) + 0)
    assert torch.cat(sums).tolist() == [2] * 18

    # Sends come first on both ranks, which outside a batch is a cycle.
    received = torch.zeros(1)
    batch = [dist.P2POp(dist.isend, torch.full((1,), float(rank)), peer), dist.P2POp(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert received.item() == peer
    assert dist.send(received, 1) is None if rank == 0 else dist.recv(received) == 0
    dist.barrier()
    dist.destroy_process_group()


def intercept(owner, names, action):
    """Call `action(name)` whenever the recorder's own code looks up one of these attributes."""

    def check(name):
        if name in names and sys._getframe(2).f_code.co_filename.startswith(str(PACKAGE)):
            action(name)

    class Watched(type(owner) if inspect.ismodule(owner) else object):
        def __getattribute__(self, name):
            check(name)
            return super().__getattribute__(name)

    class Attribute:
        def __init__(self, name):
            self.name, self.value = name, inspect.getattr_static(owner, name)

        def __get__(self, instance, kind=None):
            check(self.name)
            return self.value.__get__(instance, kind) if hasattr(self.value, "__get__") else self.value

        def __call__(self):
            """A method must look like one."""

    if inspect.ismodule(owner):
        owner.__class__ = Watched
    for name in names if inspect.isclass(owner) else ():
        setattr(owner, name, Attribute(name))


def rename(owner, name):
    def refuse(name):
        raise AttributeError(name)

    intercept(owner, [name], refuse)
    return lambda: None


def change_signature(owner, name):
    """The target takes all but `self` as one keyword argument. Its callers pass that, from outside the patch."""
    kept, inner = int(inspect.isclass(owner)), getattr(owner, name)
    setattr(owner, name, lambda *own, packed: inner(*own, *packed.args, **packed.kwargs))

    def change_callers():
        outer = getattr(owner, name)
        pack = types.SimpleNamespace
        setattr(owner, name, lambda *args, **kwargs: outer(*args[:kept], packed=pack(args=args[kept:], kwargs=kwargs)))

    return change_callers


def record(folder, hook, change):
    """`change` is made before the recorder's modules are imported, and returns what to do once it has started."""
    port = reserve_port()
    children = []
    for rank in range(2):
        if child := os.fork():
            children.append(child)
            continue
        signal.alarm(PATIENCE_S)
        try:
            then = change()
            from commtrace._torch.session import Session

            session = Session(Settings(folder, hook=hook))
            if change.__name__ == "signature":
                session.catch_up()
            then()
            job(rank, port)
            _native.finish(None)
        except BaseException:
            print(folder.name, traceback.format_exc(), file=sys.stderr)
            os._exit(1)
        os._exit(0)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0], folder.name


def survey(folder, hook):
    """Records the job on torch as it is. Returns the names that the recorder used, and its patches that were called."""
    nodes = [node for file in PACKAGE.glob("_torch/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    nodes += ast.walk(ast.parse((PACKAGE / "_patches.py").read_text()))
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    private = {word for word in words if word[0] == "_" and word[1] != "_"} | set(UNDOCUMENTED)
    log = folder.with_suffix(".txt")

    def write(kind, owner, name):
        if owner in OWNERS:
            with log.open("a") as file:
                print(kind, OWNERS.index(owner), name, file=file)

    def watch():
        for owner in OWNERS:
            names = [name for name in private if inspect.getattr_static(owner, name, None) is not None]
            intercept(owner, names, lambda name, owner=owner: write("used", owner, name))
        put = _patches.Patches._set

        def spy(patches, owner, name, patch):
            takes_all = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
            assert owner not in OWNERS or patch.__code__.co_flags & takes_all == takes_all, name
            write("used", owner, name)
            if owner in OWNERS:
                calls[patch.__code__] = (owner, name)
            put(patches, owner, name, patch)

        def profile(frame, event, _):
            if event == "call" and frame.f_code in calls:
                write("called", *calls.pop(frame.f_code))

        calls, _patches.Patches._set = {}, spy
        sys.setprofile(profile)
        return lambda: None

    record(folder, hook, watch)
    return {(kind, int(owner), name) for kind, owner, name in map(str.split, log.read_text().splitlines())}


OWNERS = [*MODULES, *CLASSES, torch.cuda.CUDAGraph]


def main():
    root, tried = Path(sys.argv[1]), set()
    torch.set_num_threads(1)
    for hook in ("native", "portable"):
        found = survey(root / f"{hook}-unchanged-torch", hook)
        cases = {("renamed", *it[1:]) for it in found} | {("signature", *it[1:]) for it in found if it[0] == "called"}
        for kind, index, name in sorted(cases - tried):

            def change(kind=kind, owner=OWNERS[index], name=name):
                return (rename if kind == "renamed" else change_signature)(owner, name)

            change.__name__ = kind
            record(root / f"{hook}-{kind}-{OWNERS[index].__name__.rpartition('.')[2]}.{name}", hook, change)
        tried |= cases


if __name__ == "__main__":
    main()
