#!/usr/bin/env bash
# Sets up .venv-classic (torch 2.1, compiled mmcv, seven OpenMMLab packages, timm) and runs the
# tests there. Arguments go to pytest.
source "$(dirname "$0")/common.sh"

env=$PWD/.venv-classic
wanted=$(cat scripts/test_classic.sh constraints-classic.txt | cksum)
if [[ $(cat "$env/.installed" 2>/dev/null) != "$wanted" ]]; then
    command -v micromamba >/dev/null ||
        fail "The classic stack needs micromamba on the PATH, to get a compiled mmcv from" \
            "conda-forge. Install micromamba, or run scripts/test.sh, which needs only Python."
    echo "Setting up $env (2 GB)."
    rm -rf "$env"
    micromamba create --quiet --yes --prefix "$env" --override-channels --channel conda-forge \
        python=3.10 'pytorch=2.1' 'mmcv=2.1.0=cpu*' 'torchvision=*=cpu*' pip
    "$env/bin/pip" install --quiet --constraint constraints-classic.txt \
        mmpretrain mmdet mmsegmentation timm schedulefree prodigyopt ftfy regex scikit-learn \
        numpy opencv-python-headless setuptools pytest pytest-xdist
    # Only their models and constructors are used, which need few of their requirements.
    "$env/bin/pip" install --quiet --constraint constraints-classic.txt --no-deps \
        mmyolo mmpose mmaction2 mmagic xtcocotools munkres json_tricks
    # conda-forge calls its MMEngine mmengine-lite, so pip would install a second one over it.
    "$env/bin/pip" install --quiet --no-deps --editable .
    # Without this, a broken stack would only make its tests skip.
    "$env/bin/python" -c 'import mmcv.ops, mmdet.models, mmpretrain.models, mmseg.models, timm'
    echo "$wanted" >"$env/.installed"
fi
run_tests "$env" "$@"
