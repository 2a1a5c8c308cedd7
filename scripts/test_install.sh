#!/usr/bin/env bash
# Installs the last commit as a wheel, an sdist and a git URL, each in a new environment outside
# the checkout, and runs `mmoptim` there. Name some of the three to run only those.
source "$(dirname "$0")/common.sh"

root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
cd "$work"

git clone --quiet "$root" source
new_venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >build.log  # the wheel is made from the sdist
mkdir project
tar -xf dist/*.tar.gz -C project --strip-components=1 --wildcards '*/configs/*'
rm -rf source

cat >project/own_rule.py <<'PYTHON'
from mmoptim_ext import Effect, Rule
from mmoptim_ext.registry import PARAM_RULES


@PARAM_RULES.register_module()
class SlowMatrices(Rule):
    def effect(self, tensor):
        return Effect(reason='a matrix', lr_mult=0.5) if tensor.ndim == 2 else None
PYTHON
cat >project/own_config.py <<'PYTHON'
_base_ = 'configs/layer_decay/vit_pretrain_digits.py'
custom_imports = dict(imports=['mmoptim_ext', 'mmoptim_ext.examples', 'own_rule'])
optim_wrapper = dict(paramwise_cfg=dict(rules=[dict(type='SlowMatrices')]))
train_cfg = dict(max_epochs=4)
PYTHON

check() {  # in a subshell, as it changes directory
    local env=$work/$1 source=$2
    local install=("$env/bin/pip" install --quiet --no-compile --constraint "$root/constraints.txt")
    new_venv "$env"
    "${install[@]}" "mmoptim_ext @ $source"
    mend_opencv "$env"
    PATH=$env/bin:$PATH
    cd project
    # With no extras: the package is whole, and has not brought an mmcv with it.
    python - <<'PYTHON'
import importlib.resources, importlib.util, sys
import mmoptim_ext
assert mmoptim_ext.__file__.startswith(sys.prefix), mmoptim_ext.__file__
assert importlib.resources.files(mmoptim_ext).joinpath('py.typed').is_file()
assert importlib.util.find_spec('mmcv') is None
PYTHON
    "${install[@]}" "mmoptim_ext[examples] @ $source"
    mmoptim explain configs/mar/mar_digits.py --strict --html page.html --plot lr.png
    mmoptim train configs/dcn/dcn_digits.py --cfg-options train_cfg.max_epochs=4
    mmoptim explain own_config.py --why head | grep 'a matrix: lr x 0.5'
    mmoptim train own_config.py --work-dir own
    mmoptim test own_config.py own/epoch_4.pth
    rm -rf "$env" own work_dirs
}

(($#)) || set -- wheel sdist git
for kind; do
    case $kind in
        wheel) source=file://$(echo "$work"/dist/*.whl) ;;
        sdist) source=file://$(echo "$work"/dist/*.tar.gz) ;;
        git) source=git+file://localhost$root ;;  # after "name @", pip 23 wants a host
        *) fail "Choose from wheel, sdist and git, not $kind." ;;
    esac
    (check "$kind" "$source")
    echo "== $kind: passed"
done
