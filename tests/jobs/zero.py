"""DeepSpeed's ZeRO with the usual two parameter groups, and gradient accumulation. Each step takes 100 ms or more.

torchrun --nproc-per-node 2 zero.py STAGE [--steps 8] [--no-engine-marks] [--fp16] [--inf-at STEP]
"""

import argparse
import time

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

MICROBATCHES = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stage", type=int)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--no-engine-marks", action="store_true", help="as a fork would that the recorder does not know")
parser.add_argument("--fp16", action="store_true", help="with a loss scale that begins too high")
parser.add_argument("--inf-at", type=int, help="the step in which rank 1 has an infinite batch")
args = parser.parse_args()

# On a CPU it would first compile an op for shared memory, which only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch has it on any CPU, if slowly
take_step = DeepSpeedEngine._take_model_step
dist.init_process_group("gloo")
if args.no_engine_marks:
    DeepSpeedEngine._take_model_step = take_step

model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
weights, others = ([it for it in model.parameters() if (it.dim() > 1) == decays] for decays in (True, False))
optimizer = torch.optim.AdamW([{"params": weights}, {"params": others, "weight_decay": 0.0}])
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": MICROBATCHES,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1 << 16, "allgather_bucket_size": 1 << 16},
    "fp16": {"enabled": args.fp16, "initial_scale_power": 22, "hysteresis": 1},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=None)
for _ in range(args.steps * MICROBATCHES):
    time.sleep(0.1 / MICROBATCHES)
    batch = torch.randn(4, 64, dtype=torch.float16 if args.fp16 else torch.float32)
    batch *= torch.inf if (engine.global_steps, dist.get_rank()) == (args.inf_at, 1) else 1
    engine.backward(engine(batch).float().square().mean())
    engine.step()
assert engine.global_steps == args.steps
dist.barrier()
dist.destroy_process_group()
time.sleep(0.2)  # for gloo to free its last tensor before Python shuts down
