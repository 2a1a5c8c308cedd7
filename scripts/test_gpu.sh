#!/usr/bin/env bash
# Runs the CUDA tests, check-resume and the step benchmark, and prints tables. It installs nothing:
# $PYTHON (default: python) needs a CUDA build of torch, MMEngine, scikit-learn and pytest.
# DEVICE=cpu tries the script itself without a GPU. Arguments go to benchmarks/optimizer_step.py.
source "$(dirname "$0")/common.sh"

python=${PYTHON:-python} device=${DEVICE:-cuda}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
[[ $device == cpu ]] && export CUDA_VISIBLE_DEVICES=  # or MMEngine would take the GPU
[[ $device == cpu ]] || "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    fail "The torch of $python sees no GPU. Name another, as in PYTHON=/path/to/python $0"

log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
"$python" -m pytest -v --color=no -k "$device" tests/{devices,kernels,optimizers,update} \
    >"$log" 2>&1 || status=$?
[[ $status == 0 ]] || cat "$log"
printf '### Tests on %s\n\n| file | passed | failed | skipped |\n| --- | --: | --: | --: |\n' "$device"
awk -F '::' '
    /^tests\/.*::/ { files[$1]; n[$1, / PASSED/ ? 1 : / SKIPPED/ ? 3 : 2]++ }
    END { for (f in files) printf "| %s | %d | %d | %d |\n", f, n[f, 1], n[f, 2], n[f, 3] }
' "$log" | sort
echo

printf '### check-resume on %s\n\n| config | same as without a stop |\n| --- | --- |\n' "$device"
for config in configs/mar/mar_digits_{ema,muon}.py; do
    # Only deterministic kernels can repeat a run bit for bit, and cuBLAS needs this setting for them.
    if CUBLAS_WORKSPACE_CONFIG=:4096:8 "$python" -m mmoptim_ext check-resume "$config" \
        --cfg-options randomness.deterministic=True >"$log" 2>&1; then
        echo "| $config | yes |"
    else
        status=1
        echo "| $config | no |"
        tail -n 20 "$log" >&2
    fi
done
echo

if "$python" -c 'import sys, torch; sys.exit(torch.__version__ < "2.4")'; then
    "$python" benchmarks/optimizer_step.py --device "$device" --seconds 5 --no-costs "$@"
else
    echo "The benchmark is left out: its fused contenders need torch 2.4."
fi
exit "$status"
