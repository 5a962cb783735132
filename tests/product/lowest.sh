#!/usr/bin/env bash
# Run the tests with the lowest versions that pyproject.toml allows. Usage: tests/product/lowest.sh [PYTEST ARGUMENTS]
# It needs uv and a package index, so CI does not run it. transformers raises some of the core's bounds, so to try
# those, set EXTRAS="server plot" and name tests that need no torch.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

extras=()
for extra in ${EXTRAS:-torch server ray parquet plot}; do extras+=(--extra "$extra"); done
uv pip compile --quiet --resolution lowest-direct "${extras[@]}" pyproject.toml >"$work/lowest.txt"
tools=(pytest pytest-timeout hypothesis scipy openai anthropic)
[[ -n ${EXTRAS:-} ]] || tools+=(peft scikit-learn playwright openai-agents pydantic-ai-slim)
uv venv --quiet "$work/venv"
uv pip install --quiet --python "$work/venv" --requirements "$work/lowest.txt" . "${tools[@]}"
"$work/venv/bin/python" -m pytest "$@"
