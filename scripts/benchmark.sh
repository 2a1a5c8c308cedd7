#!/usr/bin/env bash
# Sets up .venv and times the optimizers. Arguments go to benchmarks/optimizer_step.py.
source "$(dirname "$0")/common.sh"

set_up .venv examples
# timm's Lamb is a contender. The rest of timm needs torchvision, so the tests must not see it.
extra=$PWD/.venv/benchmark
[[ -d $extra/timm ]] ||
    .venv/bin/pip install --quiet --no-deps --constraint constraints-classic.txt --target "$extra" timm
PYTHONPATH=$extra exec .venv/bin/python benchmarks/optimizer_step.py "$@"
