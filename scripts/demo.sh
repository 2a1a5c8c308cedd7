#!/usr/bin/env bash
# Sets up .venv and trains the MAR example. Arguments go to tools/train.py.
source "$(dirname "$0")/common.sh"

set_up .venv examples
exec .venv/bin/python tools/train.py configs/mar/mar_digits.py "$@"
