"""Fine-tunes distilgpt2 with Transformers' Trainer. Kill it at any moment, and start it again on 1, 2 or 3 ranks.

    torchrun --standalone --nproc-per-node 3 examples/finetune.py --kill-after 3
    torchrun --standalone --nproc-per-node 2 examples/finetune.py
    python examples/finetune.py --folder unbroken

The last two print the same fingerprint.
"""

import argparse
import os
import signal

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import samebits
from samebits.transformers import Trainer  # In place of transformers.Trainer.

MODEL, MICRO_BATCHES = "distilbert/distilgpt2", 6


class Kill(transformers.TrainerCallback):
    """Stands in for the cluster, and takes the job away in the middle of an update."""

    def __init__(self, after):
        self.after = after

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == self.after:
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", default="finetuned", help="for the checkpoints, which take 1 GB each")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--kill-after", type=int, metavar="STEP")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [f"{a} and {b} make {a + b}." + " That is even." * ((a + b) % 2 == 0) for a in range(9) for b in range(7)]
    arguments = transformers.TrainingArguments(
        options.folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=MICRO_BATCHES // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=options.steps,
        logging_steps=1,
        save_steps=3,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(text) for text in texts],
        callbacks=[Kill(options.kill_after)],
    )
    os.makedirs(options.folder, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    if trainer.is_world_process_zero():
        print("fingerprint", samebits.fingerprint(trainer.model))


if __name__ == "__main__":
    main()
