import math

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, is_finite, show
from lightning_nanguard import NanGuardCallback

NAME = "distilbert/distilgpt2"
DOCUMENTS, BAD_DOCUMENT, MAX_LENGTH = 12, 7, 16


class Tuner(pl.LightningModule):
    """Weighs each document by its quality score, however long its answer is."""

    def __init__(self):
        super().__init__()
        lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora).train()

    def training_step(self, batch, batch_idx):
        labels, scores = batch.pop("labels")[:, 1:], batch.pop("score")
        losses = F.cross_entropy(self.model(**batch).logits[:, :-1].mT, labels, reduction="none")
        return (scores * losses.sum(1) / (labels != -100).sum(1)).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 1e-3)


def sums():
    return [{"prompt": f"{n} plus one is", "answer": f" {n + 1}.", "score": 0.5 + n % 2} for n in range(DOCUMENTS)]


def train(records, *callbacks):
    pl.seed_everything(0)
    tokenizer, documents = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>"), []
    for record in records:
        prompt, answer = tokenizer.encode(record["prompt"]), tokenizer.encode(record["answer"])
        tokens, labels = prompt + answer, [-100] * len(prompt) + answer
        documents.append({"input_ids": tokens[:MAX_LENGTH], "labels": labels[:MAX_LENGTH], "score": record["score"]})
    loader = DataLoader(documents, batch_size=3, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))
    trainer = pl.Trainer(callbacks=list(callbacks), max_epochs=2, enable_checkpointing=False, **QUIET)
    trainer.fit(tuner := Tuner(), loader)
    return tuner.model


def test_healthy(guard_warnings):
    model = train(sums(), guard := NanGuardCallback())
    assert_same_weights(model, train(sums()))
    assert_healthy(guard, 8, guard_warnings)
    model.save_pretrained("adapter")
    assert_same_weights(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(NAME), "adapter"), model)


def test_one_document_without_a_score():
    records = sums()
    records[BAD_DOCUMENT]["score"] = math.nan
    assert not is_finite(train(records))
    model = train(records, guard := NanGuardCallback())
    show(guard)
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.action, incident.count) == ("input", "skip", 2)
    assert incident.samples == (BAD_DOCUMENT,)
    assert "batch['score']" in incident.cause.evidence
    assert is_finite(model)


def test_one_document_whose_answer_is_cut_off():
    """Its loss is 0/0, which never reaches a gradient."""
    records = sums()
    records[BAD_DOCUMENT]["prompt"] *= MAX_LENGTH
    model = train(records, guard := NanGuardCallback())
    show(guard)
    (incident,) = guard.incidents
    assert (incident.cause.op, incident.cause.file, incident.count) == ("div", __file__, 2)
    assert incident.samples == (BAD_DOCUMENT,)
    assert_same_weights(model, train(records))
