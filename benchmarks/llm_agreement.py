"""What `samebits llm` finds for two real models, with stock kernels and with portable ones."""

import itertools
import json
import subprocess
from pathlib import Path

from llm_speed import MODELS
from turns import SAMEBITS

if __name__ == "__main__":
    for name, dtype, kernels in itertools.product(MODELS, ("float32", "bfloat16"), ([], ["--portable"])):
        options = ["--model", MODELS[name], "--dtype", dtype, "--prompts", Path(__file__).with_name("prompts.txt")]
        done = subprocess.run(
            [SAMEBITS, "llm", "--json", "--max-new-tokens=32", *options, *kernels], capture_output=True
        )
        report = json.loads(done.stdout)
        changes = {
            each["condition"]: (each["logits_changed"], each["responses_changed"]) for each in report["conditions"]
        }
        matter = {key: [round(share * report["prompts"]) for share in pair] for key, pair in changes.items() if pair[0]}
        print(
            name, dtype, *kernels, f"TARr {report['tar_raw']}, logits {report['logits_identical']}", matter, flush=True
        )
