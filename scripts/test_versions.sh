#!/usr/bin/env bash
# Runs the tests on other versions of torch and MMEngine, in .venv-versions:
#     scripts/test_versions.sh 'torch==2.13.0 onedl-mmengine' [PYTEST ARGUMENTS]
source "$(dirname "$0")/common.sh"

[[ ${1:-} == *mmengine* ]] || fail "Name a torch and an MMEngine: $0 'torch mmengine==0.10.6'"
read -ra requirements <<<"$1"
env=.venv-versions
new_venv $env
$env/bin/pip uninstall --quiet --yes mmengine onedl-mmengine 2>/dev/null  # they share their files
$env/bin/pip install --quiet --upgrade "${requirements[@]}" \
    matplotlib rich safetensors scikit-learn pytest pytest-xdist
mend_opencv $env
# Both require `mmengine`, which pip would install over the fork.
$env/bin/pip install --quiet --no-deps mmcv-lite --editable .
$env/bin/pip freeze | grep -E '^(torch|(onedl.)?mmengine)=='
run_tests $env "${@:2}"
