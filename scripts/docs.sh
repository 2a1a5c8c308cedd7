#!/usr/bin/env bash
# Sets up .venv and builds the manual as a site in build/site. A dead link fails the build.
# `scripts/docs.sh serve` shows it at http://127.0.0.1:8000 instead.
source "$(dirname "$0")/common.sh"

set_up .venv docs
# Zensical does not follow a link to a folder, so the pages are copied.
rm -rf build/pages
mkdir -p build/pages
cp -R README.md CHANGELOG.md LICENSE docs build/pages
(($#)) || set -- build --clean --strict
exec .venv/bin/zensical "$@"
