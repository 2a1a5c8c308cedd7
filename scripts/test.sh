#!/usr/bin/env bash
# Sets up .venv and runs the tests on current torch. Arguments go to pytest:
# `-m quick` takes under a minute.
source "$(dirname "$0")/common.sh"

set_up .venv examples,transformers,dev
run_tests .venv "$@"
