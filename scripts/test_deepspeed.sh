#!/usr/bin/env bash
# Sets up .venv-deepspeed and runs the DeepSpeed tests on the CPU, with the slower cases of FSDP
# and ZeRO. It needs a C++ compiler.
source "$(dirname "$0")/common.sh"

env=$PWD/.venv-deepspeed
set_up "$env" examples,dev
# DeepSpeed's build imports torch, so it cannot run in an isolated environment.
"$env/bin/pip" install --quiet wheel
"$env/bin/pip" install --quiet --constraint constraints.txt --no-build-isolation deepspeed
export PATH=$env/bin:$PATH  # for ninja
ALL_BACKEND_CASES=1 WORKERS=0 run_tests "$env" tests/backends/test_{deepspeed,strategies}.py "$@"
