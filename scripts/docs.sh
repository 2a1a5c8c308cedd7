#!/usr/bin/env bash
# Sets up .venv and builds the manual as a site in build/site. A dead link fails the build.
# `scripts/docs.sh serve` shows it at http://127.0.0.1:8000 instead.
source "$(dirname "$0")/common.sh"

set_up .venv docs
mkdir -p build/pages
ln -sf ../../README.md ../../LICENSE ../../docs build/pages
exec .venv/bin/mkdocs "${@:-build}"
