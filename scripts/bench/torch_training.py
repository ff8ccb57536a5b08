"""The peer's masked-LM step, and its best settings for any work."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from flax_embed._base.allocator import keep_freed_memory
from flax_embed.data.batch import Batch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
transformers.logging.disable_progress_bar()


def inputs(batch: Batch, *, padded: bool = False) -> dict[str, Any]:
    """Full sequences go in with no mask at all, which lets SDPA take its fastest kernel."""
    labels = np.full(batch.rows.ids.shape, -100)
    np.put_along_axis(labels, batch.targets, np.where(batch.weights, batch.labels, -100), 1)
    arrays = {"input_ids": batch.rows.ids, "labels": labels}
    arrays |= {"attention_mask": batch.rows.documents > 0} if padded else {}
    return {name: torch.tensor(x, device=DEVICE).long() for name, x in arrays.items()}


def trainer(config: Any, *, bfloat16: bool) -> tuple[Any, Callable[[dict[str, Any], float], Any]]:
    """Returns a new model, and a function from inputs and a rate to that step's loss."""
    torch.manual_seed(0)
    config.sparse_prediction = True
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="sdpa")
    model = model.to(DEVICE).train()
    forward = compiled(model)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)

    def step(batch: dict[str, Any], rate: float) -> Any:
        optimizer.param_groups[0]["lr"] = rate
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return model, step


def repeated(step: Callable[[], object], times: int, dtype: str) -> Callable[[], None]:
    """Returns work that calls `step` so many times in a precision, and waits for the device."""
    keep_freed_memory()

    def work() -> None:
        for _ in range(times):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
                step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return work


def compiled(function: Any) -> Any:
    """The peer gets `torch.compile` on a GPU."""
    return torch.compile(function) if DEVICE == "cuda" else function
