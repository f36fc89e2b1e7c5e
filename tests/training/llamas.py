"""A Llama from Transformers with dropout, AdamW, clipping and bfloat16, laid out over the ranks in any way."""

import contextlib
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import LlamaConfig, LlamaForCausalLM

import samebits

VOCABULARY = 301
#: In batches of 15 and micro-batches of 3, these make five micro-batches twice, and then a short one by itself.
TOKENS = torch.randint(VOCABULARY, (32, 8), generator=torch.Generator().manual_seed(0))
#: The shards of 601 are uneven, and end inside a chain.
SIZES = {"hidden_size": 48, "intermediate_size": 601, "num_attention_heads": 12, "num_key_value_heads": 6}


class Layout(NamedTuple):
    stages: int = 1
    data: int = 1
    tensor: int = 1
    fsdp: bool = True
    by_sequence: bool = False
    gpipe: bool = False

    @property
    def ranks(self):
        """0 for one process without a group."""
        return math.prod(self[:3]) if self != Layout() else 0

    def __str__(self):
        return "-".join(f"{name}{value}" for name, value in self._asdict().items() if value != getattr(Layout(), name))


def split_tensors(model, mesh, by_sequence):
    """With `by_sequence`, as PyTorch's tutorial does: the norms by position, and the two ends by vocabulary."""
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        **{name: RowwiseParallel(output_layouts=between) for name in ("self_attn.o_proj", "mlp.down_proj")},
    }
    if by_sequence:
        plan |= {name: SequenceParallel() for name in ("input_layernorm", "post_attention_layernorm")}
        plan["mlp"] = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan["self_attn"] = PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": between}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        )
        ends = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
            "model.norm": SequenceParallel(),
            "lm_head": ColwiseParallel(input_layouts=between, use_local_output=False),
        }
        parallelize_module(model, mesh, ends)
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)


class Skipped(nn.Module):
    def forward(self, hidden, *_, **__):
        return hidden


def keep_stage(model, stage, stages):
    """The rest keeps its names."""
    layers = model.model.layers
    for at in range(len(layers)):
        if at * stages // len(layers) != stage:
            layers[at] = Skipped()
    if stage > 0:
        model.model.embed_tokens = Skipped()
    if stage < stages - 1:
        model.model.norm, model.lm_head = Skipped(), Skipped()


def build(layout, **config):
    """The model, the mesh for the loader, and the stage or None."""
    torch.manual_seed(0)
    config = {"num_hidden_layers": 3, "attention_dropout": 0.1, "use_cache": False} | SIZES | config
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **config))
    if not layout.ranks:
        return model, None, None
    mesh = init_device_mesh("cpu", layout[:3], mesh_dim_names=("stages", "data", "tensor"))
    if layout.tensor > 1:
        split_tensors(model, mesh["tensor"], layout.by_sequence)
    keep_stage(model, index := mesh["stages"].get_local_rank(), layout.stages)
    for module in [*model.model.layers, model] if layout.fsdp and layout.data > 1 else ():
        if not isinstance(module, Skipped):
            fully_shard(module, mesh=mesh["data"])
    group = mesh["stages"].get_group()
    return (
        model,
        mesh["data"],
        PipelineStage(model, index, layout.stages, "cpu", group=group) if layout[0] > 1 else None,
    )


def forward(model, tokens, hidden=None):
    inputs, positions = tokens[:, :-1], torch.arange(tokens.shape[1] - 1)[None]
    given = {"input_ids": inputs} if hidden is None else {"inputs_embeds": hidden}
    with torch.autocast("cpu", torch.bfloat16):
        return model(**given, position_ids=positions, attention_mask=torch.ones(1, 1, 7, 7).tril().bool()).logits


def cross_entropy(logits, tokens, **options):
    return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten(), **options)


def train(layout, steps=3, folder=None, after_step=None, **config):
    """The fingerprint, and the loss and the norm of each step."""
    with samebits.portable():
        samebits.seed(0)
        model, mesh, stage = build(layout, **config)

        def loss_fn(tokens, *received):
            out = forward(model, tokens, *received)
            if stage and not stage.is_last:
                return out
            with loss_parallel() if layout.by_sequence else contextlib.nullcontext():
                return cross_entropy(out, tokens, ignore_index=5, reduction="sum"), (tokens[:, 1:] != 5).sum()

        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
        loader = samebits.DataLoader(TOKENS, batch_size=15, micro_batch_size=3, shuffle=True, mesh=mesh)
        schedule = stage and (ScheduleGPipe if layout.gpipe else Schedule1F1B)
        parallel = samebits.DataParallel(stage or model, schedule=schedule)
        state = {"model": model, "optimizer": optimizer, "loader": loader, "seen": []}
        if folder:
            samebits.load_checkpoint(folder, state)
        while len(state["seen"]) < steps:
            for batch in loader:
                loss = parallel.backward(batch, loss_fn)
                state["seen"].append((loss.item(), parallel.clip_grad_norm_(0.1).item()))
                optimizer.step()
                optimizer.zero_grad()
                if folder:
                    samebits.save_checkpoint(folder, state)
                if after_step:
                    after_step(len(state["seen"]))
                if len(state["seen"]) == steps:
                    break
        with torch.no_grad():
            [batch] = samebits.DataLoader(TOKENS[:7], batch_size=7, micro_batch_size=3, mesh=mesh)
            evaluation = parallel.backward(batch, loss_fn).item()
        return samebits.fingerprint(model, gather=True), state["seen"], evaluation
