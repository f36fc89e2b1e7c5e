"""samebits's Trainer beside the stock one, and its loader on streams beside PyTorch's. The sides take turns."""

import copy
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time

import datasets
import torch
import transformers
from turns import STEADY_HEAP, in_turns, summary

import samebits

TURNS, STEPS, WARM_UP = 10, 5, 2


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.readings = []

    def on_step_end(self, *args, **kwargs):
        self.readings.append(time.perf_counter())


def steps():
    """Each turn is a short call of `train`, of which the first steps don't count."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes))
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (512, 128))]
    classes = {"stock": transformers.Trainer, "ours": samebits.transformers.Trainer}

    def measure(side):
        with tempfile.TemporaryDirectory() as folder:
            options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": STEPS}
            arguments = transformers.TrainingArguments(
                folder, save_strategy="no", use_cpu=True, disable_tqdm=True, ddp_find_unused_parameters=False, **options
            )
            trainer = classes[side](copy.deepcopy(model), arguments, train_dataset=texts, callbacks=[clock := Clock()])
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
        return clock.readings[-1] - clock.readings[WARM_UP - 1]

    ratios = [turn["ours"] / turn["stock"] for turn in in_turns(TURNS, classes, measure)]
    if torch.distributed.get_rank() == 0 if torch.distributed.is_initialized() else True:
        print(f"{os.environ.get('WORLD_SIZE', 1)} rank(s): a step takes {summary(ratios, 'x')} the stock Trainer's")


class Lines(torch.utils.data.IterableDataset):
    """Lines of 256 numbers, parsed and cropped at random."""

    def __init__(self, count):
        self.count, self.at, self.line = count, 0, " ".join(map(str, range(1000, 1256)))

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        while self.at * (info.num_workers if info else 1) + (info.id if info else 0) < self.count:
            self.at += 1
            yield torch.tensor([int(word) for word in self.line.split()])[
                (start := random.randrange(128)) : start + 128
            ]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def from_hub(count):
    table = datasets.Dataset.from_dict({"input_ids": torch.randint(2048, (count, 16)).numpy()})
    return table.to_iterable_dataset(num_shards=40).shuffle(seed=0, buffer_size=1000).with_format("torch")


DATA_SETS = {"plain": Lines, "Hugging Face, shuffled": from_hub}


def loader(dataset, workers=0):
    return samebits.DataLoader(dataset, 64, micro_batch_size=16, num_workers=workers)


def loading(name, workers, count):
    """Whole epochs, with their start. The sides take turns within one, unless workers would load ahead meanwhile."""
    theirs, ours = (DATA_SETS[name](count) for _ in range(2))  # One may keep its position in itself.
    loaders = {"torch": torch.utils.data.DataLoader(theirs, 16, num_workers=workers), "ours": loader(ours, workers)}
    in_a_turn = 2 * count if workers else 640

    def epoch():
        passes, samples = {side: itertools.chain(each) for side, each in loaders.items()}, dict.fromkeys(loaders, 0)

        def measure(side):
            started, size = time.perf_counter(), loaders[side].batch_size
            samples[side] += sum(size for _ in itertools.islice(passes[side], in_a_turn // size))
            return time.perf_counter() - started

        turns = list(in_turns(count // in_a_turn + 1, loaders, measure))
        assert set(samples.values()) == {count}
        return sum(turn["torch"] for turn in turns) / sum(turn["ours"] for turn in turns)

    ratios = [epoch() for _ in range(TURNS + 1)][1:]
    print(f"{name}, {count:,} samples, {workers} workers: {summary(ratios, 'x')} PyTorch's throughput", flush=True)


def resuming(name):
    """To the first batch. Both positions lie equally far behind a snapshot."""
    dataset = DATA_SETS[name](1_100_000)
    batches = iter(first := loader(dataset))
    states, done = {}, 0
    for count in (5 * 32, 489 * 32):
        for _ in itertools.islice(batches, count - done):
            pass
        states[count * 64], done = first.state_dict(), count

    def measure(samples):
        started = time.perf_counter()
        (again := loader(dataset)).load_state_dict(states[samples])
        next(iter(again))
        return time.perf_counter() - started

    turns = list(in_turns(TURNS, states, measure))
    for samples in states:
        print(f"{name}: a resume after {samples:,} samples takes {summary([x[samples] for x in turns], ' s')}")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["trainer", "loader", "resume"]
    if parts == ["steps"]:
        steps()
        sys.exit()
    if "trainer" in parts:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        for start in ([], launcher):
            environment = os.environ | STEADY_HEAP | {"OMP_NUM_THREADS": "1"}
            subprocess.run([sys.executable, *start, __file__, "steps"], env=environment, check=True)
    for name in DATA_SETS:
        for workers, count in [(2, 128_000), (0, 128_000), (0, 16_000)] if "loader" in parts else ():
            loading(name, workers, count)
        if "resume" in parts:
            resuming(name)
