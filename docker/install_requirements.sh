#!/usr/bin/env bash
# Installs requirements.txt into the active environment, with torch built for CUDA 13 or 12.
set -euo pipefail

pins=$(dirname "${BASH_SOURCE[0]}")/requirements.txt
case ${1:-} in
  13)
    pip install --no-cache-dir --no-deps --requirement "$pins"
    ;;
  12)
    # The pinned NVIDIA packages are CUDA 13's, so torch chooses its own here. Every other pin stays.
    mapfile -t others < <(grep -Ev '^(#|$|(torch|torchvision)==|nvidia-|cuda-)' "$pins")
    mapfile -t torch < <(grep -E '^(torch|torchvision)==' "$pins")
    pip install --no-cache-dir --no-deps "${others[@]}"
    pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cu126 "${torch[@]/%/+cu126}"
    ;;
  *)
    echo "error: CUDA is '${1:-}'; build with --build-arg CUDA=13 or CUDA=12." >&2
    exit 1
    ;;
esac
