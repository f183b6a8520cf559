"""The body of scripts/check-gpt2.sh: python compare.py LOCKSTEP SCRATCH_FOLDER"""

import json
import math
import pathlib
import random
import subprocess
import sys
import unicodedata

import huggingface_hub
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

MODEL, TOLERANCE = "distilbert/distilgpt2", 1e-3
CONTEXT, BATCH, STEPS, RATE = 24, 4, 10, 1e-4
ROOT = pathlib.Path(__file__).resolve().parents[2]
TRAINING_TEXT = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")

lockstep, scratch = sys.argv[1], pathlib.Path(sys.argv[2])
failures = []


def report(what, error, allowed=TOLERANCE):
    passed = error <= allowed
    print(f"{'ok  ' if passed else 'FAIL'} {what}: {error:.3g} (at most {allowed:g})", flush=True)
    if not passed:
        failures.append(what)


def difference(a, b):
    return (torch.as_tensor(a) - torch.as_tensor(b)).abs().max().item()


def texts():
    # Unicode 3.2's characters have the same classes in every library. Later ones depend on its version.
    settled = [c for c in map(chr, range(1, 0x30000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs")]
    fragments = [*" \t\n\r\x0b\x1c\x85\xa0\u180e\u200b\u2028\u3000'a9.é中٣½\u0301😀",
                 "'s", "'LL", "  ", "<|endoftext|>"]
    choices = random.Random(0).choices
    return [
        "", TRAINING_TEXT, "It's  naïve:\r\n\tЗдравствуй, 世界! नमस्ते مرحبا ١٢٣ x² 👩‍👩‍👧 <|endoftext|><|endoftext|> end  ",
        "".join(f"{character}'s{character}1 {character}\n" for character in settled),
        *("".join(choices(fragments, k=40)) for _ in range(500)),
    ]


def observe(weights, samples):
    (scratch / "texts.json").write_text(json.dumps(samples))
    words = [lockstep, ROOT / "scripts/gpt2/observe.lua", weights, scratch, CONTEXT, BATCH, STEPS]
    subprocess.run(list(map(str, words)), check=True)
    return safetensors.torch.load((scratch / "seen.safetensors").read_bytes())


def load(folder):
    model, info = transformers.GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    return model.eval(), sum(map(len, info.values()))  # eval switches dropout off


def loss_of(model, seen, step):
    return F.cross_entropy(model(seen[f"inputs {step}"]).logits.flatten(0, 1), seen[f"targets {step}"].flatten())


@torch.no_grad()
def compare_forward(title, model, seen):
    report(f"{title} logits", difference(model(seen["inputs 1"]).logits, seen["logits"]))
    report(f"{title} loss", difference(loss_of(model, seen, 1), seen["loss"]))


def train_in_lockstep(weights):
    words = [lockstep, "run", "-n", 2, "--device", "cpu", ROOT / "scripts/train/gpt.lua", scratch / "train.txt",
             "--weights", weights, "--export", scratch / "tuned", "--metrics", scratch / "metrics.jsonl",
             "--context", CONTEXT, "--batch", BATCH, "--steps", STEPS, "--lr", RATE, "--dropout", 0, "--sample", 12]
    subprocess.run(list(map(str, words)), check=True)
    return [json.loads(line)["loss"] for line in (scratch / "metrics.jsonl").read_text().splitlines()]


def rate_factor(steps_taken, warmup=STEPS // 10):
    if steps_taken < warmup:
        return (steps_taken + 1) / warmup
    return 0.1 + 0.9 * (1 + math.cos(math.pi * (steps_taken - warmup) / (STEPS - warmup))) / 2


def train_in_pytorch(model, seen):
    groups = [{"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
              {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    for step in range(1, STEPS + 1):
        loss = loss_of(model, seen, step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item()


def main():
    transformers.logging.disable_progress_bar()
    print(f"{MODEL}, PyTorch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    weights = huggingface_hub.snapshot_download(
        MODEL, allow_patterns=["model.safetensors", "config.json", "vocab.json", "merges.txt", "tokenizer*.json"])
    (scratch / "train.txt").write_text(TRAINING_TEXT, encoding="utf-8")
    samples = texts()
    seen = observe(weights, samples)

    tokenizer = transformers.AutoTokenizer.from_pretrained(weights, model_max_length=sys.maxsize)
    expected = tokenizer(samples)["input_ids"]
    wrong = sum(ids != seen[f"ids {i}"].tolist() for i, ids in enumerate(expected, 1))
    report(f"texts whose ids differ, of {len(samples)} with {sum(map(len, expected))} tokens", wrong, 0)

    model, _ = load(weights)
    compare_forward("published", model, seen)
    ours, theirs = train_in_lockstep(weights), list(train_in_pytorch(model, seen))
    for title, losses in ("Lockstep, 2 ranks", ours), ("PyTorch, 1 process", theirs):
        print(f"     {title:18}", *(f"{loss:.5f}" for loss in losses))
    report(f"losses of {STEPS} steps", difference(ours, theirs))

    exported, problems = load(scratch / "tuned")
    report("exported weights that are missing, unexpected or misshapen", problems, 0)
    compare_forward("exported", exported, observe(scratch / "tuned", []))
    with torch.no_grad():
        gap = difference(loss_of(exported, seen, 1), loss_of(model, seen, 1))
    report("exported loss against PyTorch's own training", gap)
    exported_ids = transformers.AutoTokenizer.from_pretrained(scratch / "tuned")(samples[2])["input_ids"]
    report("exported tokenizers that differ", exported_ids != expected[2], 0)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
