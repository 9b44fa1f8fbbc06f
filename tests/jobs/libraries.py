"""Jobs whose collectives are all issued by other people's code. Hugging Face and Lightning also make the group.

    torchrun --nproc-per-node 2 libraries.py NAME BACKEND FOLDER [--profile]

FOLDER/rankN.json gets a digest of the rank's results and, with --profile, the ops that torch's profiler saw.
"""

import argparse
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from common import start
from workloads import Job, trainer

STEPS = 4
WIDTH = 64
Results = Iterable[torch.Tensor]


def hugging_face(backend: str, folder: Path) -> Results:
    """Trainer, and so Accelerate, on a GPT-2: gradient accumulation, logging, evaluation and a saved checkpoint."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=128, n_positions=16, n_embd=WIDTH, n_layer=2, n_head=2, attn_implementation="eager")
    config.bos_token_id = config.eos_token_id = 0
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(128, (64, 16))]
    arguments = TrainingArguments(
        folder / "saved",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        use_cpu=backend == "gloo",
        ddp_backend=backend,
        report_to="none",
        disable_tqdm=True,
    )
    run = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, eval_dataset=texts[:8])
    loss = run.train().training_loss
    return [torch.tensor(loss), *run.model.parameters()]


def lightning(backend: str, folder: Path) -> Results:
    """DDP with a synchronised metric, validation and a saved checkpoint."""
    from pytorch_lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1))

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            loss = self.layers(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def validation_step(self, batch: torch.Tensor) -> None:
            self.log("held_out", self.layers(batch).square().mean(), sync_dist=True)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    world, on_host = int(os.environ["WORLD_SIZE"]), backend == "gloo"
    batches = torch.utils.data.DataLoader(torch.randn(8 * STEPS * world, WIDTH), batch_size=8)
    run = Trainer(
        strategy="ddp",
        accelerator="cpu" if on_host else "cuda",
        devices=world if on_host else 1,
        num_nodes=1 if on_host else world,
        sync_batchnorm=not on_host,
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    run.fit(model := Model(), batches, batches)
    return [*run.callback_metrics.values(), *model.parameters()]


def sharded(job: Job) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    return FullyShardedDataParallel(job.mlp(), auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]), device_id=job.device)


def fsdp1(backend: str, _folder: Path) -> Results:
    job = Job(*start(backend), WIDTH)
    step = trainer(model := sharded(job), job.batch())
    return [*(step() for _ in range(STEPS)), model.clip_grad_norm_(1.0), *model.parameters()]


def inductor(backend: str, _folder: Path) -> Results:
    """DDP round a model whose generated code has an all-reduce of its own."""
    job = Job(*start(backend), WIDTH)

    class Centred(nn.Module):
        def forward(self, batch: torch.Tensor) -> torch.Tensor:
            total = batch.detach().sum(0)
            dist.all_reduce(total)
            return batch - total / (job.world * len(batch))

    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, WIDTH), Centred()).to(job.device))
    step = trainer(torch.compile(model, backend="inductor"), job.batch())
    losses = [step() for _ in range(STEPS)]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    # DDP's own code breaks the graph, and recording must add no break.
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    return [torch.tensor(breaks), *losses, *model.parameters()]


def checkpoint(backend: str, folder: Path) -> Results:
    """torch.distributed.checkpoint saves, saves from its own thread while training goes on, and loads."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    job = Job(*start(backend), WIDTH)
    model = fully_shard(job.mlp(), mesh=dist.init_device_mesh(job.device.type, (job.world,)))
    step, savers = trainer(model, job.batch()), dist.new_group(backend="gloo")
    step()
    dcp.save(model.state_dict(), checkpoint_id=folder / "sync")
    step()
    saving = dcp.async_save(model.state_dict(), checkpoint_id=folder / "async", process_group=savers)
    results = [step() for _ in range(STEPS - 2)]
    saving.result()
    for saved in ("sync", "async"):
        dcp.load(state := model.state_dict(), checkpoint_id=folder / saved)
        results += [tensor.full_tensor() for tensor in state.values()]
    return results


JOBS = {job.__name__: job for job in (hugging_face, lightning, fsdp1, inductor, checkpoint)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=JOBS)
    parser.add_argument("backend", choices=("gloo", "nccl"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--profile", action="store_true")
    args, rank = parser.parse_args(), os.environ["RANK"]
    os.environ.update(HF_HUB_OFFLINE="1", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    if args.backend == "nccl":
        # Each rank is a host with one GPU, to the frameworks and to NCCL, so that they can all use the same one.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=rank)
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(0)

    all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.autograd.profiler.profile(args.profile, experimental_config=all_threads) as profile:
        results = JOBS[args.name](args.backend, args.folder)
    events = [event.name() for event in profile.kineto_results.events()] if profile else []
    seen = {
        "digest": hashlib.sha256(repr([tensor.tolist() for tensor in results]).encode()).hexdigest(),
        "calls": Counter(event for event in events if event.startswith("c10d::")),
    }
    args.folder.mkdir(exist_ok=True)
    (args.folder / f"rank{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
    time.sleep(0.2)  # for gloo to free its last tensor before Python shuts down


if __name__ == "__main__":
    main()
