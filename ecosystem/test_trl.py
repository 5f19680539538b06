"""Fine-tunes of distilgpt2 under Hugging Face's Trainer and TRL's SFTTrainer. They download the model."""

import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig

from lightning_nanguard import guard_trainer

MODEL, BAD, LENGTH = "distilbert/distilgpt2", 17, 32
USUAL = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "use_cpu": True, "bf16": False, "report_to": []}
USUAL |= {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 8}


def pairs(bad):
    """The bad row's prompt is so long that truncation cuts its whole answer off."""
    rows = [{"prompt": f"What is {n} plus {n + 1}?", "completion": f" It is {2 * n + 1}."} for n in range(24)]
    rows[BAD]["prompt"] *= 20 if bad else 1
    return rows


def with_trainer(folder, bad):
    def encode(row):
        prompt, answer = (tokenizer(text)["input_ids"] for text in row.values())
        return {"input_ids": (prompt + answer)[:LENGTH], "labels": ([-100] * len(prompt) + answer)[:LENGTH]}

    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model, arguments = hf.AutoModelForCausalLM.from_pretrained(MODEL), hf.TrainingArguments(str(folder), **USUAL)
    return hf.Trainer(model, arguments, hf.DataCollatorForSeq2Seq(tokenizer), list(map(encode, pairs(bad))))


def with_trl(folder, bad):
    """It drops or survives a row without an answer, so a hook divides by 0 at a token of the bad row."""
    hf.set_seed(0)
    rows, tokenizer = pairs(False), hf.AutoTokenizer.from_pretrained(MODEL)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL)
    if bad:
        rows[BAD]["prompt"] += " zebra"
        token = tokenizer(" zebra")["input_ids"][0]
        model.transformer.wte.register_forward_hook(lambda _, ids, out: out / (ids[0] != token).unsqueeze(-1))
    arguments = trl.SFTConfig(
        str(folder), **USUAL | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    )
    adapter = LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True)
    data = Dataset.from_list(rows)
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, peft_config=adapter)


@pytest.mark.parametrize("build", [with_trainer, with_trl])
def test_a_healthy_fine_tune_is_untouched(build, tmp_path):
    (plain := build(tmp_path, bad=False)).train()
    guard = guard_trainer(guarded := build(tmp_path, bad=False))
    guarded.train()
    assert not guard.incidents
    torch.testing.assert_close(guarded.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert guarded.state.log_history[:-1] == plain.state.log_history[:-1]


@pytest.mark.parametrize("build", [with_trainer, with_trl])
def test_a_bad_row_is_named(build, tmp_path):
    guard = guard_trainer(trainer := build(tmp_path, bad=True))
    trainer.train()
    assert [incident.samples for incident in guard.incidents] == [(BAD,)]
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert "nan" not in str(trainer.state.log_history)
