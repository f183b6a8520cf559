#!/usr/bin/env bash
# Compares scripts/train/gpt.lua with Hugging Face's GPT-2, on distilbert/distilgpt2: token ids, logits, the losses of
# 10 AdamW steps on 2 ranks, and the exported weights loaded back. It downloads the model, 350 MB, once.
#
#   scripts/check-gpt2.sh PYTHON    one that has torch; transformers, if missing, goes in a cached virtual environment
source "$(dirname "$0")/lib/common.sh"

offer_help "$@"
(($# == 1)) || bad_usage "give a Python interpreter"
python=$1
[[ -x $build/bin/lockstep ]] || die "there is no $build/bin/lockstep; build it first"
"$python" -c 'import torch' || die "$python cannot import torch"

if ! "$python" -c 'import transformers' 2>/dev/null; then
  environment=$cache/transformers-$(realpath "$(command -v "$python")" | cksum | cut -d' ' -f1)
  say "Installing transformers in $environment"
  "$python" -m venv --system-site-packages "$environment"
  python=$environment/bin/python
  "$python" -m pip install --quiet transformers
fi

"$python" "$root/scripts/gpt2/compare.py" "$build/bin/lockstep" "$scratch"
