"""`guard_trainer`, against the same Hugging Face Trainer without it."""

import json
import math
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from lightning_nanguard import NanGuardCallback, TrainingHaltedError, cli, guard_trainer, replay, scan
from lightning_nanguard.runtime import checkpoint_files
from tests.helpers import assert_identical, is_finite, make_trainer, one_line, read_scalars

hf = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def rows(count=96, nan=()):
    ids = torch.randint(5, 50, (count, 8), generator=torch.Generator().manual_seed(0))
    labels = (ids[:, :4].float().mean(1) - 27) / 9
    labels[list(nan)] = math.nan
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def bert():
    torch.manual_seed(0)
    return hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **SIZES))


def llama():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"]))


def own_loss(outputs, labels, num_items_in_batch=None):
    return (outputs.logits[:, 0] - labels).square().mean() / 2


def new_trainer(data, model=bert, kind=hf.Trainer, scaled=False, callbacks=None, loss=None, **arguments):
    usual = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    usual |= {"learning_rate": 3e-3, "use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    arguments = hf.TrainingArguments("out", **usual | {"label_names": ["labels"]} | arguments)
    trainer = kind(model(), arguments, None, data, rows(8), callbacks=callbacks, compute_loss_func=loss)
    if scaled:  # Accelerate has no fp16 on a CPU, but steps any scaler that it has.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256)
        trainer.accelerator.unscale_gradients = lambda: unscale(trainer)
    return trainer


def unscale(trainer):
    trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)


def train(trainer, resume=None, **keywords):
    guard = guard_trainer(trainer, **keywords)
    trainer.train(resume)
    return guard


class Ruin(hf.TrainerCallback):
    def __init__(self, *steps):
        self.steps = steps

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in self.steps:
            model.classifier.weight.data.fill_(math.nan)


OPTIONS = {
    "plain": {},
    "unclipped": {"max_grad_norm": 0, "gradient_accumulation_steps": 1},
    "own loss": {"loss": own_loss},
    "bf16": {"bf16": True},
    "scaled": {"scaled": True},
    "LoRA": {"model": lora},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_healthy_run_is_untouched_and_a_nan_label_is_named(name):
    (plain := new_trainer(rows(), **OPTIONS[name])).train()
    healthy = new_trainer(rows(), **OPTIONS[name])
    assert not train(healthy).incidents
    assert_identical(healthy.model.state_dict(), plain.model.state_dict())
    assert "training_step" not in vars(healthy)

    guard = train(trainer := new_trainer(rows(nan=[77]), num_train_epochs=2, **OPTIONS[name]))
    (incident,) = guard.incidents
    assert (incident.samples, incident.count, guard.stats.skipped_steps) == ((77,), 2, 2)
    assert "`batch['labels']` holds NaN" in str(incident)
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step - 2
    assert is_finite(trainer.model.state_dict())


def test_a_row_without_a_label_is_named_and_a_replay_leaves_a_subclass_as_it_was():
    class Counting(hf.Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            loss = super().compute_loss(*args, **kwargs)
            self._metrics["train"]["loss"].append(loss.item())
            return loss

    data = [row | {"labels": row["input_ids"].clone()} for row in rows(12)]
    data[7]["labels"].fill_(-100)
    trainer = new_trainer(data, llama, Counting, per_device_train_batch_size=1, gradient_accumulation_steps=1)
    vars(trainer)["_metrics"] = {"train": (gathered := defaultdict(list))}  # As in TRL's trainers.
    guard = train(trainer)
    assert ([each.samples for each in guard.incidents], trainer.calls) == ([(7,)], 12)
    assert list(map(math.isfinite, gathered["loss"])) == [True] * 11


def test_no_checkpoint_holds_nan_and_a_resume_keeps_the_counts_and_the_cut():
    options = {"save_strategy": "steps", "save_steps": 4, "lr_scheduler_type": "constant", "logging_steps": 1}
    train(new_trainer(rows(), callbacks=[Ruin(4, 6)], **options))
    assert [checkpoint_files.check(str(path))[1] for path in Path("out").glob("*/*.safetensors")] == [[]] * 3
    guard = train(trainer := new_trainer(rows(), **options), resume="out/checkpoint-8")
    assert (guard.stats.steps, guard.stats.rollbacks) == (12, 2)
    assert trainer.state.log_history[-2]["learning_rate"] == pytest.approx(3e-4)
    assert train(new_trainer(rows())).stats.rollbacks == 0


def test_samples_are_named_and_swapped_out_in_the_epochs_after_a_resume():
    options = {"save_strategy": "steps", "save_steps": 10, "num_train_epochs": 4}
    train(new_trainer(rows(), **options | {"max_steps": 10}))
    guard = train(new_trainer(rows(nan=range(0, 96, 9)), **options), resume="out/checkpoint-10")
    assert sorted(guard.incidents[0].samples) == list(range(0, 96, 9))
    assert guard.stats.replaced_samples >= 22


def test_a_rollback_gives_early_stopping_its_patience_back():
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    stopper = hf.EarlyStoppingCallback(3, early_stopping_threshold=1e9)
    trainer = new_trainer(rows(), callbacks=[stopper, Ruin(7)], load_best_model_at_end=True, **options)
    assert (train(trainer).stats.rollbacks, trainer.state.global_step) == (1, 12)


def test_the_check_takes_a_trainers_folder_as_one_checkpoint(capsys):
    new_trainer(rows(), save_strategy="steps", save_steps=4).train()
    assert cli.main(["check", "out"]) == 0
    new_trainer(rows(), save_strategy="steps", save_steps=4, callbacks=[Ruin(12)]).train()
    assert cli.main(["check", "out"]) == 1
    assert capsys.readouterr().out.endswith("The newest finite checkpoint is out/checkpoint-8\n")
    with pytest.raises(ValueError, match=r"is a folder.*from_pretrained"):
        scan(bert(), [], loss_fn=print, ckpt_path="out/checkpoint-8")


def test_a_halt_leaves_a_checkpoint_to_resume_and_a_step_to_replay():
    Path("guard.yaml").write_text("action: halt\npatience: 1")
    trainer = new_trainer(rows(nan=[77]), save_strategy="epoch", gradient_accumulation_steps=1)
    with pytest.raises(TrainingHaltedError, match="resume_from_checkpoint=") as halt:
        train(trainer, path="guard.yaml")
    model = bert()
    assert replay(halt.value.incident.path, model, loss_fn=lambda inputs: model(**inputs).loss).phase == "input"
    assert Path(halt.value.incident.path).parts[:2] == ("out", "_nanguard")  # `push_to_hub` leaves that out.
    assert train(new_trainer(rows(), gradient_accumulation_steps=1), halt.value.checkpoint_path).stats.steps == 24
    assert json.loads(Path(halt.value.checkpoint_path, "nanguard.json").read_text())["faults"] == 1


@pytest.mark.parametrize("report_to", [[], ["tensorboard"]])
def test_the_scalars_reach_tensorboard_and_every_integration(report_to):
    class Integration(hf.TrainerCallback):
        __module__ = "transformers.integrations.other"

        def on_log(self, args, state, control, logs, **kwargs):
            heard.update(logs)

    heard = {}
    train(new_trainer(rows(nan=[77]), report_to=report_to, logging_steps=6, callbacks=[Integration()]))
    (folder,) = Path("out/runs").iterdir()
    scalars = read_scalars(folder)
    assert scalars["nanguard/skipped_steps"][11] == heard["nanguard/skipped_steps"] == 1
    assert ("train/loss" in scalars) == bool(report_to)


def test_advice_is_in_the_trainers_words():
    guard = train(new_trainer(rows(), learning_rate=1e25, max_grad_norm=0, optim="sgd"), action="warn")
    assert "`max_grad_norm`" in one_line(guard.incidents[0])


def test_each_guard_in_the_others_trainer_says_what_to_write():
    with pytest.raises(TypeError, match="guard_trainer"):
        new_trainer(rows(), callbacks=[NanGuardCallback()])
    with pytest.raises(TypeError, match="NanGuardCallback"):
        guard_trainer(make_trainer())
    (trainer := new_trainer(rows())).is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed"):
        guard_trainer(trainer)
