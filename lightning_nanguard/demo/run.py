"""Trains the demo's model in fp16 AMP on a CPU, through staged trouble."""

import shlex
import warnings

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import disable_possible_user_warnings

from lightning_nanguard import ActivationMonitor, NanGuardCallback
from lightning_nanguard.demo.model import CharModel, Documents, held_out_loss

LOG_FOLDER = "nanguard_demo"
BATCH_SIZE = 8


def fp16_on_cpu() -> MixedPrecision:
    """Real fp16 AMP. Its scale starts high and grows every 100 steps, so that a short run meets overflows."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=100))


def run(steps: int) -> None:
    documents, glitch = Documents(steps * BATCH_SIZE, seed=0), steps * 6 // 11
    order = list(documents.shuffled(BATCH_SIZE, seed=0).sampler)
    documents.empty.add(empty := order[steps // 4 * BATCH_SIZE + 5])  # It comes up a quarter of the way in.
    print(
        f"Training a character-level transformer on Python's manual for {steps} steps, in fp16 AMP on the CPU.\n"
        f"Staged: document {empty} of {len(documents)}, which are shuffled, is empty, and one update near step {glitch}"
        " has a huge learning rate.\n"
    )
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")  # The scaler skips the very first step.
    torch.manual_seed(0)
    model = CharModel(steps, lr_glitches={glitch: 1e5})
    before = held_out_loss(model)
    trainer = pl.Trainer(
        accelerator="cpu",
        plugins=[fp16_on_cpu()],
        max_steps=steps,
        logger=TensorBoardLogger(LOG_FOLDER, name="", default_hp_metric=False),
        log_every_n_steps=5,
        callbacks=[NanGuardCallback(), ActivationMonitor(every_n_steps=10), TQDMProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, documents.shuffled(BATCH_SIZE, seed=0))
    print(
        f"\nThe held-out loss went from {before:.2f} to {held_out_loss(model):.2f}.\n"
        f"Read the incidents again:  nanguard report {shlex.quote(str(trainer.log_dir))}\n"
        f"See the NanGuard tab:      tensorboard --logdir {LOG_FOLDER}"
    )
