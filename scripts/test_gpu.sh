#!/usr/bin/env bash
# Runs the CUDA tests and the step benchmark, and prints tables. It installs nothing: $PYTHON
# (default: python) needs a CUDA build of torch, MMEngine and pytest. DEVICE=cpu tries the script
# itself without a GPU. Arguments go to benchmarks/optimizer_step.py.
source "$(dirname "$0")/common.sh"

python=${PYTHON:-python} device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
[[ $device == cpu ]] || "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    fail "The torch of $python sees no GPU. Name another, as in PYTHON=/path/to/python $0"

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
"$python" -m pytest -v --color=no -k "$device" tests/kernels tests/optimizers tests/runtime \
    >"$log" 2>&1 || status=$?
[[ $status == 0 ]] || cat "$log"
printf '### Tests on %s\n\n| file | passed | failed | skipped |\n| --- | --: | --: | --: |\n' "$device"
awk -F '::' '
    /^tests\/.*::/ { files[$1]; n[$1, / PASSED/ ? 1 : / SKIPPED/ ? 3 : 2]++ }
    END { for (f in files) printf "| %s | %d | %d | %d |\n", f, n[f, 1], n[f, 2], n[f, 3] }
' "$log" | sort
echo

if "$python" -c 'import sys, torch; sys.exit(torch.__version__ < "2.4")'; then
    "$python" benchmarks/optimizer_step.py --device "$device" --seconds 5 --no-costs "$@"
else
    echo "The benchmark is left out: its fused contenders need torch 2.4."
fi
exit "$status"
