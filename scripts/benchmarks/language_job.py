"""One job of the `sft` benchmark: `language_job.py trainkit|trl DATA BATCH STEPS OPTIONS`.

It prints its figures as JSON. With no steps it only reads and tokenises. Otherwise TRL gets trainkit's samples, in
trainkit's order, so that both have the same batches and the same loss.
"""

import json
import os
import sys
import tempfile
import threading
import time
from typing import Any

import torch

import trainkit
from trainkit.run import main
from trainkit_recipes.lm import LanguageModel

from .large_job import own_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIGURES: dict[str, Any] = {"stamps": [], "losses": [], "peak": 0}


def watch_memory() -> None:
    while True:
        time.sleep(0.005)
        FIGURES["peak"] = max(FIGURES["peak"], own_bytes() if FIGURES["stamps"] else 0)


def stamp(steps: int) -> None:
    FIGURES["stamps"].append(time.perf_counter())
    if len(FIGURES["stamps"]) > steps:
        print(f"\n{json.dumps(FIGURES)}", flush=True)
        os._exit(0)  # before anything is saved


class Stamped(LanguageModel):
    def loss(self, model: Any, batch: Any) -> Any:
        mean = super().loss(model, batch)
        FIGURES["losses"].append(mean.total.item() / mean.count)
        return mean

    def after_step(self, model: Any) -> None:
        stamp(int(sys.argv[4]))


def trl_trainer(dataset: Any, out: str, **options: Any) -> Any:
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = trl.SFTConfig(out, bf16=False, use_cpu=True, report_to="none", learning_rate=1e-4, **options)
    return lambda: trl.SFTTrainer(model, config, train_dataset=dataset(), processing_class=tokenizer)


def train_with_trl(data: str, batch: int, steps: int, out: str, options: dict[str, Any]) -> None:
    import datasets
    import transformers

    samples = LanguageModel(MODEL, data, max_tokens=2048).dataset("train")
    order = [position for positions in trainkit.RankSampler(len(samples), batch) for position in positions]
    rows = [dict(zip(("input_ids", "labels"), samples[k][0].tolist())) for k in order[: batch * (steps + 1)]]
    options |= {"per_device_train_batch_size": batch, "train_sampling_strategy": "sequential", "max_length": None}
    trainer = trl_trainer(lambda: datasets.Dataset.from_list(rows), out, **options)()
    compute_loss = trainer.compute_loss

    def noting(*arguments: Any, **keywords: Any) -> Any:
        FIGURES["losses"].append((loss := compute_loss(*arguments, **keywords)).item())
        return loss

    class Stamping(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamp(steps)

    trainer.compute_loss = noting
    trainer.add_callback(Stamping())
    trainer.train()


def read(contender: str, data: str, out: str, options: dict[str, Any]) -> None:
    import datasets

    if contender == "trl":
        work = trl_trainer(
            lambda: datasets.load_dataset("json", data_files=data, cache_dir=out)["train"], out, **options
        )
    else:
        recipe = LanguageModel(MODEL, data)
        _ = recipe.stops, trainkit.init()

        def work() -> None:
            recipe.dataset("train")

    stamp(1)
    work()
    stamp(1)


if __name__ == "__main__":
    contender, data, batch, steps, options = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
    if options.pop("watch_memory", False):
        threading.Thread(target=watch_memory, daemon=True).start()
    out = tempfile.mkdtemp(dir=os.path.dirname(data))
    if not steps:
        read(contender, data, out, options)
    elif contender == "trl":
        train_with_trl(data, batch, steps, out, options)
    else:
        settings = {"model": MODEL, "data": data, "max_tokens": 2048, "_target_": "__main__.Stamped", **options}
        keys = [f"recipe.{key}={value}" for key, value in settings.items()]
        main(["+recipe=lm", *keys, f"train.batch_size={batch}", f"train.steps={steps + 2}", f"out={out}"])
