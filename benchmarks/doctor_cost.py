"""How long `samebits doctor` takes, with an empty cache of kernels and with a filled one, and what it finds."""

import os
import subprocess
import sys
import tempfile
import time

DOCTOR = [sys.executable, "-m", "samebits", "doctor"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SAMEBITS_CACHE"] = cache
        for state in ("empty", "filled"):
            start = time.perf_counter()
            subprocess.run(DOCTOR, capture_output=True, check=True)
            print(f"doctor, {state} cache: {time.perf_counter() - start:.0f} s", flush=True)
        subprocess.run([*DOCTOR, "--fp", "--reductions", "--cudnn", "--training", "--rl"], check=True)
