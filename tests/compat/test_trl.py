"""TRL's trainers, with the recipe in docs/trainers.md, against the same runs without it."""

import pytest
import torch

from models import our_calls
from project import save_small_checkpoint
from support import CHECKPOINT, exhaustive, fa

trl, datasets, peft = map(pytest.importorskip, ["trl", "datasets", "peft"])

PROMPTS = ["The sky is", "Grass is", "Snow is", "Coal is"]
ANSWERS = [" blue.", " green.", " white.", " black."]


def length(completions, **_):
    return [float(len(set(text))) for text in completions]


# For each, its columns, its own settings, and its trainer's own arguments.
METHODS = {
    "SFT": ({"completion": ANSWERS}, {}, {}),
    "DPO": ({"chosen": ANSWERS, "rejected": ANSWERS[::-1]}, {}, {}),
    "GRPO": ({}, {"num_generations": 2, "max_completion_length": 6}, {"reward_funcs": length}),
}


def trainer_for(method, with_lora, directory):
    columns, settings, arguments = METHODS[method]
    config = getattr(trl, f"{method}Config")(
        directory / "out",
        max_steps=2,
        per_device_train_batch_size=4,
        optim="sgd",  # Adam would magnify the rounding of gradients that are near 0.
        learning_rate=0.1,
        bf16=False,
        save_strategy="no",
        model_init_kwargs={"dtype": torch.float32},
        **settings,
    )
    torch.manual_seed(0)
    return getattr(trl, f"{method}Trainer")(
        str(directory / CHECKPOINT),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS, **columns}),
        peft_config=peft.LoraConfig(target_modules="all-linear") if with_lora else None,
        **arguments,
    )


def change_of_weights(trainer):
    trained = [each for each in trainer.model.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(trained)
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trained) - before


@pytest.mark.parametrize(
    "method, with_lora", [("SFT", True), ("DPO", True), ("GRPO", True), exhaustive("DPO", False)]
)
def test_a_fused_trainer_learns_the_same(method, with_lora, tmp_path):
    save_small_checkpoint(tmp_path)
    expected = change_of_weights(trainer_for(method, with_lora, tmp_path))
    trainer = trainer_for(method, with_lora, tmp_path)
    fa.fuse(trainer.model)
    if getattr(trainer, "ref_model", None) is not None:
        fa.fuse(trainer.ref_model)
    with our_calls() as specs:
        change = change_of_weights(trainer)
    assert specs and (change - expected).norm() < 1e-3 * expected.norm()
    report = fa.explain(trainer.model)
    assert len(report.fused) == (10 if with_lora else 2) and not report.skipped
