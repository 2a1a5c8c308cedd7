#!/usr/bin/env bash
# Runs the CUDA tests and a short benchmark, in one process each. It installs nothing: $PYTHON
# (default: python) needs a CUDA build of torch, MMEngine and pytest. Arguments go to pytest.
source "$(dirname "$0")/common.sh"

python=${PYTHON:-python}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
has_gpu "$python" ||
    fail "The torch of $python sees no GPU. Name another, as in PYTHON=/path/to/python $0"

status=0
GPU_TESTS=1 "$python" -m pytest -v --durations=5 tests/{devices,kernels,optimizers,update} "$@" ||
    status=$?
echo "The tests took $SECONDS s."
"$python" benchmarks/gpu.py --quick || status=$?
exit "$status"
