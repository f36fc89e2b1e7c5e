"""A DQN with everything pinned, and then with one source of chance freed at a time."""

from __future__ import annotations

import dataclasses
import statistics

from samebits.doctor import dqn
from samebits.doctor.dqn import Outcome, Seeds
from samebits.doctor.results import Plot, Result, Row, is_installed
from samebits.kernels.context import portable
from samebits.runtime.processors import using_threads

_OTHER_SEEDS, _LAST_EPISODES, _STEPS = (1, 2, 3), 5, 3000


def run() -> Result:
    """Train once for each seed of each source."""
    if not is_installed("gymnasium"):
        return Result(skipped=["all of it needs gymnasium: pip install gymnasium"])

    def trained(threads: int = 1, **freed: int) -> Outcome:
        with using_threads(threads):
            return dqn.train(Seeds(**freed), _STEPS)

    result, usual = Result(), trained()
    groups = {
        source.name.replace("_", " "): [usual, *(trained(**{source.name: seed}) for seed in _OTHER_SEEDS)]
        for source in dataclasses.fields(Seeds)
    }
    pinned = {"nothing": [usual, trained()]}
    if result.can_cure():
        with portable():
            pinned["threads, under portable()"] = [trained(1), trained(2)]
    rows = [_row(name, runs) for name, runs in (pinned | groups).items()]
    title = f"The mean return of the last {_LAST_EPISODES} episodes, after {_STEPS:,} steps"
    result.add_table("sources", title, rows)
    for name, runs in groups.items():
        series = {f"seed {seed}": run.returns for seed, run in enumerate(runs)}
        result.plots.append(Plot(f"Returns, with only the {name} freed", "step", series))
    freed = rows[len(pinned) :]
    widest, changing = max(freed, key=lambda row: row["spread"]), sum(row["distinct_weights"] > 1 for row in freed)
    words = f"{changing} of {len(freed)} sources change the weights"
    if widest["spread"]:
        words += f"; {widest['freed']} alone spreads returns by {widest['spread']:.0f}"
    result.found(bool(changing), words, "use samebits run, and report several seeds")
    result.cure(all(runs[0] == runs[1] for runs in pinned.values()), "pinned, the same weights and returns")
    return result


def _row(freed: str, runs: list[Outcome]) -> Row:
    returns = [statistics.fmean(total for _, total in run.returns[-_LAST_EPISODES:]) for run in runs]
    return {
        "freed": freed,
        "runs": len(runs),
        "distinct_weights": len({run.weights for run in runs}),
        "least": min(returns),
        "greatest": max(returns),
        "spread": max(returns) - min(returns),
    }
