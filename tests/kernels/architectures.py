"""Forty workloads of real libraries under `portable()`. Prints a JSON object with the digests of each.

    python architectures.py [--threads N] [--rounds N] [--compiled] [--bfloat16] [NAME ...]

It needs Transformers, timm, torchvision, Diffusers and PEFT. A case returns what to work on and the function that
does so, which gives named tensors. A name that begins with "!" is that of a fact.
"""

import argparse
import copy
import json
import random
import traceback
import warnings

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
import torchvision
import transformers as T
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits

T.logging.set_verbosity_error()
CASES = {}


def case(f):
    CASES[f.__name__] = f
    return f


def ids(b=3, n=24, v=256):
    return torch.randint(3, v, (b, n))


def step(model, loss, out=None, opt=None):
    opt = opt or [torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)]
    loss.backward()
    r = {
        "loss": loss.detach(),
        "grad": torch.cat([p.grad.flatten().float() for p in model.parameters() if p.grad is not None]),
    }
    if out is not None:
        r["out"] = out.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for o in opt:
        o.step()
    r["weights"] = torch.cat(
        [p.detach().flatten().float() for p in model.state_dict().values() if p.is_floating_point()]
    )
    return r


LM = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 256,
}


def lm_run(o, gen=True, autocast=False, opt=None):
    m, x = o
    m.train()
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
        y = m(input_ids=x, labels=x, use_cache=False)
    r = step(m, y.loss, y.logits, opt and opt(m))
    if gen:
        m.eval()
        p = x[:, :8].clone()
        a = torch.ones_like(p)
        a[0, :3] = 0
        p[0, :3] = 0
        g = m.generate(
            input_ids=p,
            attention_mask=a,
            max_new_tokens=4,
            min_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        r["gen"] = torch.stack(g.logits)
        r["~sampled"] = m.generate(
            input_ids=p,
            attention_mask=a,
            max_new_tokens=4,
            do_sample=True,
            top_p=0.9,
            temperature=0.8,
            repetition_penalty=1.1,
        )
        r["~beam"] = m.generate(input_ids=p, attention_mask=a, max_new_tokens=3, num_beams=2, do_sample=False)
    return r


def llama_(**k):
    return T.LlamaForCausalLM(T.LlamaConfig(**{**LM, **k}))


@case
def llama():
    return (llama_(), ids()), lm_run


@case
def llama_bf16_weights():
    return (llama_().bfloat16(), ids()), lambda o: lm_run(
        o, opt=lambda m: [torch.optim.AdamW(m.parameters(), lr=1e-3, fused=True)]
    )


@case
def llama_autocast():
    return (llama_(), ids()), lambda o: lm_run(o, gen=False, autocast=True)


@case
def llama_yarn():
    return (
        llama_(
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        ),
        ids(),
    ), lambda o: lm_run(o, gen=False)


@case
def llama_gradckpt():
    m = llama_(attention_dropout=0.1)

    def run(o):
        m2 = copy.deepcopy(o[0])
        s = torch.get_rng_state()
        plain = lm_run((m2, o[1]), gen=False)
        torch.set_rng_state(s)
        o[0].gradient_checkpointing_enable()
        r = lm_run(o, gen=False)
        return {"~" + k: v for k, v in r.items()} | {"!equals_no_ckpt": torch.equal(r["grad"], plain["grad"])}

    return (m, ids()), run


@case
def selective_ckpt():
    import functools

    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def run(o):
        m, _x = o
        seen = set()

        def policy(ctx, op, *a, **k):
            seen.add(str(op))
            return (
                CheckpointPolicy.MUST_SAVE
                if "mm" in str(op) or "attention" in str(op)
                else CheckpointPolicy.PREFER_RECOMPUTE
            )

        m.gradient_checkpointing_enable(
            {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}
        )
        return lm_run(o, gen=False) | {"!attn_ops": sorted(s for s in seen if "atten" in s)}

    return (llama_(), ids()), run


@case
def flop_counter():
    from torch.utils.flop_counter import FlopCounterMode

    def run(o):
        with FlopCounterMode(display=False) as f:
            r = lm_run(o, gen=False)
        return r | {"!flops": f.get_total_flops()}

    return (llama_(), ids()), run


@case
def compiled():
    def run(o):
        o[0].compile()
        return lm_run(o, gen=False)

    return (llama_(), ids()), run


@case
def flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask
    from torch.nn.attention.flex_attention import flex_attention as fa

    def run(o):
        doc = torch.arange(128) // 50
        bm = create_block_mask(lambda b, h, q, k: (q >= k) & (doc[q] == doc[k]), None, None, 128, 128, device="cpu")
        with torch.no_grad():
            return {"out": fa(*o, block_mask=bm)}

    return [torch.randn(1, 2, 128, 16) for _ in range(3)], run


@case
def lora():
    import peft

    return (
        peft.get_peft_model(
            llama_(),
            peft.LoraConfig(
                r=4, target_modules="all-linear", use_dora=True, init_lora_weights="gaussian", task_type="CAUSAL_LM"
            ),
        ),
        ids(),
    ), lm_run


@case
def lora_pissa():
    import peft

    return (
        peft.get_peft_model(llama_(), peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa")),
        ids(),
    ), lambda o: lm_run(o, gen=False)


@case
def muon():
    def opt(m):
        h = [p for n, p in m.named_parameters() if p.ndim == 2 and "layers" in n]
        return [
            torch.optim.Muon(h, lr=0.02),
            torch.optim.Adafactor([p for p in m.parameters() if all(p is not q for q in h)]),
        ]

    return (llama_(), ids()), lambda o: lm_run(o, gen=False, opt=opt)


@case
def resize_embeddings():  # every SFT that adds chat tokens
    m = llama_()
    m.resize_token_embeddings(264)
    return (m, ids()), lambda o: lm_run(o, gen=False)


@case
def complex_rope():  # Meta's llama, torchtitan, Llama 4, DeepSeek
    def run(o):
        x = o.clone().requires_grad_()
        f = torch.outer(torch.arange(24.0), 1 / 1e4 ** (torch.arange(0, 16, 2) / 16))
        cis = torch.polar(torch.ones_like(f), f)
        y = torch.view_as_real(torch.view_as_complex(x.reshape(2, 24, 8, 2)) * cis).flatten(2)
        (y * y.roll(1, 1)).sum().backward()
        return {"out": y.detach(), "grad": x.grad}

    return torch.randn(2, 24, 16), run


@case
def qwen3_moe():
    return (
        T.Qwen3MoeForCausalLM(
            T.Qwen3MoeConfig(
                **LM, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, output_router_logits=False
            )
        ),
        ids(),
    ), lm_run


@case
def mixtral():
    return (
        T.MixtralForCausalLM(T.MixtralConfig(**LM, num_local_experts=4, output_router_logits=True)),
        ids(),
    ), lambda o: lm_run(o, gen=False)


@case
def qwen3_next():
    return (
        T.Qwen3NextForCausalLM(
            T.Qwen3NextConfig(
                **LM,
                head_dim=16,
                layer_types=["linear_attention", "full_attention"],
                linear_key_head_dim=16,
                linear_value_head_dim=16,
                linear_num_key_heads=2,
                linear_num_value_heads=4,
                num_experts=4,
                num_experts_per_tok=2,
                moe_intermediate_size=32,
                shared_expert_intermediate_size=32,
            )
        ),
        ids(),
    ), lm_run


@case
def mamba():
    return (
        T.MambaForCausalLM(T.MambaConfig(vocab_size=256, hidden_size=64, state_size=8, num_hidden_layers=2)),
        ids(),
    ), lm_run


@case
def t5():
    def run(o):
        m, x, y = o
        z = m(input_ids=x, labels=y)
        r = step(m, z.loss, z.logits)
        m.eval()
        return r | {
            "gen": torch.stack(
                m.generate(
                    x, max_new_tokens=4, min_new_tokens=4, output_logits=True, return_dict_in_generate=True
                ).logits
            )
        }

    return (
        T.T5ForConditionalGeneration(
            T.T5Config(
                vocab_size=256,
                d_model=64,
                d_kv=16,
                d_ff=128,
                num_layers=2,
                num_heads=4,
                dropout_rate=0.0,
                decoder_start_token_id=0,
            )
        ),
        ids(n=40),
        ids(n=10),
    ), run


def audio(n=16000):
    return (np.random.RandomState(0).randint(-3000, 3000, n) / 32768).astype("float32")


def whisper_():
    return T.WhisperForConditionalGeneration(
        T.WhisperConfig(
            vocab_size=256,
            d_model=64,
            encoder_layers=1,
            decoder_layers=1,
            encoder_attention_heads=4,
            decoder_attention_heads=4,
            encoder_ffn_dim=128,
            decoder_ffn_dim=128,
            max_source_positions=50,
            max_target_positions=32,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            decoder_start_token_id=1,
            suppress_tokens=None,
            begin_suppress_tokens=None,
        )
    )


def whisper_run(o):
    m, f, y = o
    z = m(input_features=f, labels=y)
    r = step(m, z.loss, z.logits)
    m.eval()
    return r | {"features": f, "~tokens": m.generate(f, max_new_tokens=4)}


@case
def whisper_model():
    return (whisper_(), torch.randn(2, 80, 100), ids(2, 8)), whisper_run


@case
def whisper_extractor():
    return (
        whisper_(),
        T.WhisperFeatureExtractor(chunk_length=1)(audio(), sampling_rate=16000, return_tensors="pt").input_features,
        ids(1, 8),
    ), whisper_run


def w2v():
    return T.Wav2Vec2ForCTC(
        T.Wav2Vec2Config(
            vocab_size=32,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
            conv_dim=(16, 16, 16),
            conv_stride=(5, 4, 4),
            conv_kernel=(10, 4, 4),
            num_conv_pos_embeddings=16,
            num_conv_pos_embedding_groups=2,
            hidden_dropout=0.0,
            activation_dropout=0.0,
            attention_dropout=0.0,
            final_dropout=0.0,
            layerdrop=0.0,
        )
    )


@case
def wav2vec2_ctc():
    def run(o):
        z = o[0].train()(o[1], labels=o[2])
        return step(o[0], z.loss, z.logits)

    return (w2v(), torch.randn(2, 4000), ids(2, 6, 32)), run


@case
def wav2vec2_noloss():
    def run(o):
        z = o[0].train()(o[1])
        return step(o[0], z.logits.square().mean(), z.logits)

    return (w2v(), torch.randn(2, 4000)), run


@case
def vit():
    def run(o):
        z = o[0](o[1], labels=torch.tensor([0, 1]), interpolate_pos_encoding=True)
        return step(o[0], z.loss, z.logits)

    return (
        T.ViTForImageClassification(
            T.ViTConfig(
                hidden_size=64,
                num_hidden_layers=2,
                num_attention_heads=4,
                intermediate_size=128,
                image_size=32,
                patch_size=8,
            )
        ),
        torch.randn(2, 3, 48, 48),
    ), run


@case
def detr():
    def run(o):
        lab = [
            {"class_labels": torch.tensor([0, 1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3], [0.3, 0.6, 0.1, 0.2]])}
        ] * 2
        z = o[0](o[1], labels=lab)
        return step(o[0], z.loss, z.logits)

    bb = T.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    return (
        T.DetrForObjectDetection(
            T.DetrConfig(
                backbone_config=bb,
                d_model=32,
                encoder_layers=1,
                decoder_layers=1,
                encoder_ffn_dim=64,
                decoder_ffn_dim=64,
                encoder_attention_heads=2,
                decoder_attention_heads=2,
                num_queries=5,
                dropout=0.0,
                num_labels=3,
            )
        ),
        torch.randn(2, 3, 64, 64),
    ), run


def timm_(name, size=64, **k):
    import timm

    def run(o):
        z = o[0](o[1])
        return step(o[0], F.cross_entropy(z, torch.tensor([0, 1, 2, 3]), label_smoothing=0.1), z)

    return (
        timm.create_model(name, num_classes=5, **k).to(memory_format=torch.channels_last),
        torch.randn(4, 3, size, size),
    ), run


@case
def convnext():
    return timm_("convnextv2_atto", depths=(1, 1, 1, 1))


@case
def efficientnet():
    return timm_("test_efficientnet")


@case
def swin():
    return timm_(
        "swin_tiny_patch4_window7_224",
        img_size=64,
        window_size=4,
        embed_dim=24,
        depths=(2, 2),
        num_heads=(2, 4),
        drop_path_rate=0.0,
    )


@case
def mask_rcnn():
    from torchvision.models.detection import MaskRCNN, faster_rcnn, rpn
    from torchvision.models.detection import mask_rcnn as mr

    bb = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    bb.out_channels = 8

    def pool(s):
        return torchvision.ops.MultiScaleRoIAlign(["0"], s, 2)

    m = MaskRCNN(
        bb,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=pool(3),
        mask_roi_pool=pool(4),
        box_head=faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 3),
        mask_head=mr.MaskRCNNHeads(8, (8,), 1),
        mask_predictor=mr.MaskRCNNPredictor(8, 8, 3),
    )

    def run(o):
        mask = torch.zeros(1, 64, 64, dtype=torch.uint8)
        mask[:, 10:40, 10:40] = 1
        return step(
            o[0],
            sum(
                o[0](
                    [o[1]], [{"boxes": torch.tensor([[10.0, 10, 40, 40]]), "labels": torch.tensor([1]), "masks": mask}]
                ).values()
            ),
        )

    return (m, torch.rand(3, 64, 64)), run


def tv(name, make, dtype):
    def f():
        from torchvision.transforms import v2

        x = torch.randint(0, 256, (2, 3, 64, 64), dtype=torch.uint8)
        x = x if dtype == "u8" else x / 255
        return x, lambda o: {"~out": [make(v2)(o) for _ in range(8 if "aug" in name else 1)]}

    CASES[f"v2_{name}"] = f


tv(
    "imagenet_aug",
    lambda v: v.Compose(
        [
            v.RandomResizedCrop(32, antialias=True),
            v.RandomHorizontalFlip(),
            v.RandAugment(),
            v.TrivialAugmentWide(),
            v.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v.ToDtype(torch.float32, scale=True),
            v.GaussianBlur(5),
            v.Normalize([0.5] * 3, [0.2] * 3),
            v.RandomErasing(1.0),
        ]
    ),
    "u8",
)
tv(
    "affine_elastic",
    lambda v: v.Compose(
        [v.RandomAffine(20, shear=5, interpolation=v.InterpolationMode.BILINEAR), v.ElasticTransform()]
    ),
    "f",
)
tv("perspective", lambda v: v.RandomPerspective(p=1.0), "f")
tv("mixup", lambda v: lambda x: v.MixUp(num_classes=3)(x, torch.tensor([0, 1])), "f")
tv("cutmix", lambda v: lambda x: v.CutMix(num_classes=3)(x, torch.tensor([0, 1])), "f")
tv("jpeg", lambda v: v.JPEG(50), "u8")


def unet_(sched, **kw):
    import diffusers as D

    m = D.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )

    def run(o):
        m, x, n, c = o
        t = torch.tensor([10, 700])
        z = m(D.DDPMScheduler(beta_schedule="squaredcos_cap_v2").add_noise(x, n, t), t, c).sample
        r = step(m, F.mse_loss(z, n), z)
        s = getattr(D, sched)(**kw)
        s.set_timesteps(5)
        y = n
        with torch.no_grad():
            for t in s.timesteps:
                y = s.step(m(s.scale_model_input(y, t), t, c).sample, t, y).prev_sample
        return r | {"gen": y}

    return (m, torch.randn(2, 4, 8, 8), torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16)), run


@case
def unet_ddim():
    return unet_("DDIMScheduler")


@case
def unet_dpm_karras():
    return unet_("DPMSolverMultistepScheduler", use_karras_sigmas=True)


@case
def unet_euler_karras():
    return unet_("EulerDiscreteScheduler", use_karras_sigmas=True)


@case
def unet_unipc():
    return unet_("UniPCMultistepScheduler")


@case
def ppo_orthogonal():
    m = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 6))
    for layer in m[::2]:
        nn.init.orthogonal_(layer.weight, 2**0.5)

    def run(o):
        m, x, a = o
        w = m[0].weight.detach().clone()
        d = torch.distributions.Categorical(logits=m(x))
        n = torch.distributions.Normal(m(x), 1.0)
        return step(m, -(d.log_prob(a) + d.entropy() + n.log_prob(x[:, :6]).sum(1)).mean()) | {
            "~s": d.sample(),
            "~n": n.sample(),
            "!orthogonal": bool(torch.allclose(w.T @ w, 2 * torch.eye(17), atol=1e-5)),
        }

    return (m, torch.randn(32, 17), torch.randint(6, (32,))), run


def narrowed(x):
    is_float = isinstance(x, nn.Module) or x.is_floating_point()
    return x.bfloat16() if is_float else x


def outcome_of(name, options):
    random.seed(0), np.random.seed(0), torch.manual_seed(0), torch.compiler.reset()
    from samebits.kernels.compiling.graphs import calls

    calls.clear()
    subject, run = CASES[name]()
    subject = tree_map_only((nn.Module, torch.Tensor), narrowed, subject) if options.bfloat16 else subject
    for each in tree_leaves(subject) if options.compiled else ():
        if isinstance(each, nn.Module):
            each.compile()
    rounds = [run(subject) for _ in range(options.rounds)]
    digests = {key: samebits.fingerprint([each[key] for each in rounds])[:12] for key in rounds[0] if key[0] != "!"}
    return {
        "digests": digests,
        "facts": {key: x for key, x in rounds[0].items() if key[0] == "!"},
        "calls": dict(calls),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("names", nargs="*")
    options, found = parser.parse_args(), {}
    torch.set_num_threads(options.threads)
    warnings.simplefilter("error", samebits.NotPortableWarning)
    with samebits.portable():
        for name in options.names or CASES:
            try:
                found[name] = outcome_of(name, options)
            except Exception:
                found[name] = {"error": traceback.format_exc(-4)}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
