#!/usr/bin/env bash
# Sets up .venv and runs the tests on current torch: with the GPU hidden, and then the CUDA tests if
# there is a GPU. Arguments go to pytest: `-m quick` takes under a minute.
source "$(dirname "$0")/common.sh"

set_up .venv examples,transformers,dev
has_gpu .venv/bin/python || { run_tests .venv "$@"; exit; }
# Status 5 means that the arguments select no test, which is fine for one of the two passes.
run_tests .venv "$@" || (($? == 5))
GPU_TESTS=1 WORKERS=0 run_tests .venv "$@" || (($? == 5))
