#!/usr/bin/env bash
# Sets up .venv-deepspeed and runs the DeepSpeed tests on the CPU. It needs a C++ compiler.
source "$(dirname "$0")/common.sh"

env=$PWD/.venv-deepspeed
set_up "$env" examples,dev
# DeepSpeed's build imports torch, so it cannot run in an isolated environment.
"$env/bin/pip" install --quiet wheel
"$env/bin/pip" install --quiet --constraint constraints.txt --no-build-isolation deepspeed
PATH=$env/bin:$PATH WORKERS=0 run_tests "$env" tests/backends/test_deepspeed.py "$@"  # PATH: for ninja
