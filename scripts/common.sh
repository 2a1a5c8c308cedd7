# Sourced by the other scripts. It moves to the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
    echo "error: $*" >&2
    exit 1
}

# new_venv DIR: make a virtual environment, unless there is one. $PYTHON picks the interpreter.
new_venv() {
    local python=${PYTHON:-python3}
    [[ -x $1/bin/pip ]] && return
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "Python 3.10 or later is needed. Name one, as in PYTHON=python3.11 $0"
    "$python" -m venv "$1" || fail "Cannot make $1. On Debian or Ubuntu, install python3-venv."
}

# mend_opencv DIR: MMEngine asks for the OpenCV wheel that links libGL, which servers lack. The
# headless wheel goes on top of it, so that pip still finds MMEngine's requirement met.
mend_opencv() {
    "$1/bin/python" -c 'import cv2' 2>/dev/null && return
    local version
    version=$("$1/bin/pip" freeze | sed -n 's/^opencv-python==/==/p')
    "$1/bin/pip" install --quiet --force-reinstall --no-deps "opencv-python-headless$version"
}

# set_up DIR EXTRAS: install this checkout in DIR. Nothing is done if that is up to date.
set_up() {
    local stamp="$1/.installed-$2" wanted
    wanted=$(cat setup.cfg constraints.txt | cksum)
    [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && return
    echo "Setting up $1, which takes a few minutes the first time."
    new_venv "$1"
    "$1/bin/pip" install --quiet --constraint constraints.txt torch --editable ".[$2]"
    mend_opencv "$1"
    echo "$wanted" >"$stamp"
}

# run_tests DIR [PYTEST ARGUMENTS]: two workers of one thread each, unless $WORKERS says otherwise.
run_tests() {
    OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 "$1/bin/python" -m pytest -n "${WORKERS:-2}" "${@:2}"
}

# has_gpu PYTHON
has_gpu() {
    "$1" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
}
