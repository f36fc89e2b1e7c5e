"""Print docs/ops.md, from the table that `portable()` itself follows."""

import collections
import textwrap

import torch

from samebits.kernels import ops, routes, table

SECTIONS = {
    routes.OURS: "Our kernels. On integers, which are exact, they are PyTorch's.",
    routes.DECOMPOSED: "Built from the other ops, as are all `_foreach_*` ops.",
    routes.EXACT: "PyTorch's kernels, which give the same bits everywhere as they are. So do their `*_copy` forms.",
    routes.REFUSED: "These raise `NotPortableError`. Many are internal, or for other devices.",
}

ops.load()
names = {routes.base_name(name) for name in set.union(*routes.ops_with_code("CPU"))}
groups = collections.defaultdict(list)
for name in sorted(names | {name for name in table.ENTRIES if "::" not in name}):
    is_in_place = name.endswith("_") and name[:-1] in names
    if not (is_in_place or name.startswith("_foreach_") or name.removesuffix("_copy") in names - {name, "index"}):
        groups[routes.treatment(name)].append(f"`{name}`")

print("# Portable ops\n")
introduction = (
    f"What each aten op of PyTorch {torch.__version__.partition('+')[0]} does inside [`portable()`](kernels.md), on "
    "dense CPU tensors. A name stands for all overloads and for the in-place form. An op that is not listed has no "
    "kernel of its own: PyTorch defines it through these. `make reference` writes this page."
)
print(textwrap.fill(introduction, 120))
for kind, meaning in SECTIONS.items():
    print(
        f"\n## {kind.capitalize()} ({len(groups[kind])})\n\n{meaning}\n\n{textwrap.fill(' '.join(groups[kind]), 120)}"
    )
