#!/usr/bin/env bash
# Tests other people's optimizers with bitsandbytes among them. MMEngine imports it wherever it is
# installed, which doubles the start-up of every process, so it is kept apart from the other tests.
source "$(dirname "$0")/common.sh"

set_up .venv examples,transformers,dev
extra=$PWD/.venv/bitsandbytes
[[ -d $extra/bitsandbytes ]] ||
    .venv/bin/pip install --quiet --no-deps --constraint constraints.txt --target "$extra" bitsandbytes
PYTHONPATH=$extra WORKERS=0 run_tests .venv tests/optimizers/test_other_optimizers.py "$@"
