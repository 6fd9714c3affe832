"""Fine-tune SmolLM2 with transformers' Trainer and LoRA or QLoRA: as it is, and after `fuse`."""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers
from kernels import get_kernel
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from .fuse_llama import MIB, ON_GPU, Run, bytes_kept

BATCH = 256 if ON_GPU else 2
FOODS = ("apples", "bagels", "lemons", "muffins", "onions", "pears", "pies", "plums")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")


def orders(tokenizer: Any, count: int) -> list[dict[str, list[int]]]:
    """The task: turn an order into JSON. Only the answer counts towards the loss."""
    draw, examples = random.Random(0), []
    for _ in range(count):
        amount, food, day = draw.randrange(2, 100), draw.choice(FOODS), draw.choice(DAYS)
        prompt = tokenizer.encode(f"Order: Please send {amount} {food} on {day}.\nJSON:")
        answer = json.dumps({"item": food, "count": amount, "day": day})
        tokens = prompt + tokenizer.encode(f" {answer}{tokenizer.eos_token}")
        examples.append(
            {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}
        )
    return examples


class Progress(transformers.TrainerCallback):
    """Prints and keeps each step's loss and time."""

    def __init__(self, name: str) -> None:
        self.name, self.start = name, 0.0
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (loss := kwargs["logs"].get("loss")) is not None:  # Reading it has waited for the GPU.
            self.seconds.append(time.perf_counter() - self.start)
            self.losses.append(float(loss))
            step = f"step {state.global_step:3} of {state.max_steps}"
            print(f"{self.name}  {step}  loss {self.losses[-1]:.4f}", flush=True)


def load(source: str, in_4_bits: bool) -> Any:
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "use_cache": False}
    if not in_4_bits:
        return transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    options["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    # Checkpointing stays off, so that the table can show what backward keeps.
    return prepare_model_for_kbit_training(model, False)


def finetune(name: str, options: argparse.Namespace, fa: Any) -> Run:
    transformers.set_seed(0)  # Both runs get the same adapters, batches and dropout masks.
    tokenizer, steps = transformers.AutoTokenizer.from_pretrained(options.model), options.steps
    base = load(options.model, options.in_4_bits)
    lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    model = get_peft_model(base, lora)
    if name == "fused":
        print(fa.fuse(model, keep=options.keep))  # This line is the only difference.

    examples, progress = orders(tokenizer, steps * BATCH), Progress(name)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    with tempfile.TemporaryDirectory() as directory:
        settings = transformers.TrainingArguments(
            directory,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            learning_rate=1e-3,
            bf16=ON_GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=ON_GPU,
        )
        trainer = transformers.Trainer(
            model, settings, data_collator=collate, train_dataset=examples, callbacks=[progress]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    batch = collate(examples[:BATCH]).to(base.device)
    kept = bytes_kept(lambda: model(**batch), model)
    return Run(progress.losses, 1e3 * statistics.median(progress.seconds), kept / MIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--keep", choices=["projections", "fp8", "input"], default="projections")
    parser.add_argument("--4-bit", dest="in_4_bits", action="store_true", help="QLoRA, on nf4")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    transformers.logging.disable_progress_bar()
    print(f"device: {torch.cuda.get_device_name() if ON_GPU else 'CPU'}")
    runs = {name: finetune(name, options, fa) for name in ("plain", "fused")}

    print(f"\n{'':8}{'first loss':>12}{'last loss':>12}{'ms/step':>10}{'MiB for backward':>18}")
    for name, (losses, step_ms, kept_mib) in runs.items():
        print(f"{name:8}{losses[0]:12.4f}{losses[-1]:12.4f}{step_ms:10.1f}{kept_mib:18.1f}")
    if not ON_GPU:
        print(
            "\nThe CPU runs plain PyTorch, so this shows the losses and the memory, not the speed."
        )


if __name__ == "__main__":
    main()
