"""Chooses a rank's library and device, and describes them."""

import contextlib
import importlib
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from commtrace._torch import process

# The type of device that each library is for, unless it is the accelerator that torch was built for.
DEVICE_TYPES = {"gloo": "cpu", "nccl": "cuda", "hccl": "npu", "xccl": "xpu"}
# The packages that teach torch a type of device, where torch does not load them by itself.
PLUGINS = {"npu": "torch_npu"}


@dataclass(frozen=True)
class Hardware:
    library: str
    device: torch.device

    @classmethod
    def choose(cls, library: str | None, device_type: str | None, place_on_host: int) -> "Hardware":
        torch_here = f"torch {torch.__version__} in {sys.executable}"
        if not dist.is_available():
            raise RuntimeError(f"{torch_here} was built without torch.distributed; name another Python with --python")
        device_type = device_type or DEVICE_TYPES.get(library or "")
        if plugin := PLUGINS.get(device_type or ""):
            try:
                importlib.import_module(plugin)
            except ImportError as error:
                raise RuntimeError(
                    f"an {device_type} needs {plugin}, which {torch_here} cannot load: {error}"
                ) from None
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        usable = ["cpu"] if accelerator is None or accelerator.type == "mps" else [accelerator.type, "cpu"]
        device_type = device_type or usable[0]
        if device_type not in usable:
            advice = "check the driver, or pass --torch-backend gloo"
            raise RuntimeError(f"{torch_here} finds no {device_type} device, only {' and '.join(usable)}; {advice}")
        library = library or dist.get_default_backend_for_device(device_type)
        able = [name for name, types in dist.Backend.backend_capability.items() if device_type in types]
        able = [name for name in able if name not in ("fake", "mpi") and dist.is_backend_available(name)]
        if library not in able:
            raise RuntimeError(f"{torch_here} has no {library} for {device_type}; it has {', '.join(able) or 'none'}")
        index = None if device_type == "cpu" else place_on_host % torch.accelerator.device_count()
        return cls(library, torch.device(device_type, index))

    @property
    def on_host(self) -> bool:
        """Whether waiting for an op blocks the host."""
        return self.library == "gloo" or self.device.type == "cpu"

    @property
    def is_nccl(self) -> bool:
        return self.library.startswith("nccl")

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.device)

    def bind(self) -> None:
        """Make the device this thread's."""
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def memory(self) -> tuple[int, int] | None:
        """The device's free bytes, and those in use by any process."""
        if self.device.type == "cpu":
            return None
        for owner, name in ((torch.accelerator, "get_memory_info"), (self.module, "mem_get_info")):
            with contextlib.suppress(AttributeError, RuntimeError):
                free, total = getattr(owner, name)(self.device.index)
                return free, total - free
        return None

    def identify(self) -> tuple[str | None, str | None]:
        """The device's model and UUID."""
        if self.device.type == "cpu":
            model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
            return model[1] if model else None, None
        properties = self.module.get_device_properties(self.device.index)
        uuid = getattr(properties, "uuid", None)
        prefix = "GPU-" if self.device.type == "cuda" else ""
        return properties.name, None if uuid is None else prefix + str(uuid)

    def describe(self) -> dict[str, object]:
        (name, uuid), found = self.identify(), json.loads(process.describe("replay"))
        unused = () if self.is_nccl else ("nccl",)
        return {
            "versions": {part: version for part, version in found["versions"].items() if part not in unused},
            "library_file": found.get("library") if self.is_nccl else None,
            "library": self.library,
            "device_type": "rocm" if self.device.type == "cuda" and torch.version.hip else self.device.type,
            "device_index": self.device.index,
            "device_name": name,
            "device_uuid": uuid,
            "on_host": self.on_host,
        }
