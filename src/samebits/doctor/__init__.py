"""Experiments that show what is and isn't reproducible on this machine, one to a file.

Each has a `run()` that gives a `Result`.
"""

#: By name, the module and what it does.
EXPERIMENTS = {
    "check-deps": ("deps", "Libraries, devices, threads and switches."),
    "fp": ("fp", "One sum, over orders, chunks, threads and precisions."),
    "reductions": ("reductions", "Nine ways to sum on several threads."),
    "cudnn": ("cudnn", "The choice of convolution algorithm."),
    "gnn": ("gnn", "Message passing on a graph."),
    "training": ("training", "How one ULP, or a thread count, grows in training."),
    "rl": ("rl", "What each source of chance does to a DQN's returns."),
    "hardware": ("hardware", "Every core against known answers."),
}
