"""Fine-tunes google/flan-t5-small in fp16, which overflows, and again with the line that the report offers."""

import math
from pydoc_data.topics import topics

import lightning.pytorch as pl
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision

from benchmarks import common
from lightning_nanguard import KeepInFloat32, NanGuardCallback, TrainingHaltedError

NAME = "google/flan-t5-small"
STEPS = 30


class Tuner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).train()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.t5(**batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def batches():
    """Passages of Python's manual, each to be continued."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    words = " ".join(topics[name] for name in ("objects", "exceptions", "execmodel")).split()
    for step in range(STEPS):
        starts = [50 * step, 50 * step + 25]
        sources = ["Continue: " + " ".join(words[start : start + 12]) for start in starts]
        targets = [" ".join(words[start + 12 : start + 18]) for start in starts]
        batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        yield batch


def fine_tune(device, *callbacks):
    torch.manual_seed(0)
    model, amp = Tuner(), MixedPrecision("16-mixed", device, torch.amp.GradScaler(device))
    common.make_trainer(device, *callbacks, plugins=[amp]).fit(model, batches())
    finite = [loss for loss in model.losses if math.isfinite(loss)]
    return f"a finite loss on {len(finite)} of {len(model.losses)} steps"


def main():
    device = common.start(__doc__).device
    transformers.logging.disable_progress_bar()
    print(f"As it is: {fine_tune(device)}.\n", flush=True)
    began = common.now()
    try:
        fine_tune(device, NanGuardCallback(action="halt", patience=1, save_reproductions=0))
    except TrainingHaltedError as error:
        incident = error.incident
    print(f"{incident}\n\nThat run took {common.now() - began:.0f} s.", flush=True)
    guard = NanGuardCallback(diagnose=False)
    outcome = fine_tune(device, guard, KeepInFloat32(modules=incident.cause.fp32_modules))
    print(f"With that line: {outcome}. {guard.stats}")


if __name__ == "__main__":
    main()
