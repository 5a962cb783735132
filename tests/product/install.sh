#!/usr/bin/env bash
# Install the committed tree as a user would, in new environments outside the checkout, and run it.
# Usage: tests/product/install.sh [FOLDER]. It compiles twice and needs a package index, so CI does not run it.
# Everything goes into FOLDER, which is kept, or else into a temporary folder, which is removed.
# GGUF names a file to extract the record with, in place of the small model.
# With CORE=1 it stops before the extras.
# WHEEL is the absolute path of a wheel that is already built, such as one from `make wheel`, and PYTHON must fit it.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/../.." && pwd)
if (($#)); then
  mkdir "$1"
  work=$(cd "$1" && pwd)
else
  work=$(mktemp -d)
fi
keep=$# server=
trap '[[ -z $server ]] || kill "$server"; ((keep)) || rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export UNSPOOL_CACHE=$work/cache
small=HuggingFaceTB/SmolLM2-135M-Instruct
extractor=${GGUF:-$small}

step() { echo "== ${SECONDS}s: $*"; }
fail() { echo "FAILED: $*" >&2 && exit 1; }
install() { "$1/bin/python" -m pip install --quiet --no-compile "${@:2}"; }
environment() { "${PYTHON:-python3}" -m venv "$1" && install "$@"; }

main_job() {
  "$1/bin/python" -c 'import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") and "torch is installed")'
  "$1/bin/unspool" generate --schema tree/examples/person.schema.json --max-tokens 60 "${@:2}" \
    "Extract the name, age, job and city as JSON: Mara Lindqvist, 34, teaches chemistry in Lisbon." | tee person.json
  "$1/bin/python" -c 'import json; person = json.load(open("person.json")); assert person["age"] == 34, person'
}

# Each environment packs the model itself. Only its own programs are on the PATH, so there is no compiler.
label() {
  PATH=$work/$1/bin UNSPOOL_CACHE=$work/cache-$1 unspool batch tickets.xlsx -o "$1.xlsx" --model "$small" \
    --template "{text}" --label animals --label cooking
  "$1/bin/python" - "$1.xlsx" <<'EOF' | tee "$1.rows"
import sys, openpyxl

header, *rows = openpyxl.load_workbook(sys.argv[1]).active.values
print(header, *rows, sep="\n")
assert [(row[0], row[header.index("label")]) for row in rows] == [(1, "animals"), (2, "cooking"), (3, "animals")]
EOF
}

names_extra() {
  local status=0
  wheel/bin/unspool "${@:2}" >/dev/null 2>error.txt || status=$?
  cat error.txt
  ((status == 2)) && grep -qF "unspool[$1]: pip install" error.txt || fail "unspool ${*:2} does not ask for [$1]"
  sed 's/.*: pip install//' error.txt >"$1.advice"
}

follow_advice() { xargs wheel/bin/python -m pip install --quiet --no-compile "${@:2}" <"$1.advice"; }

step "the source archive, and a wheel built from it"
git clone --quiet "$checkout" tree
environment tools build
tools/bin/python -m build ${WHEEL:+--sdist} --outdir dist tree >build.log 2>&1 || { tail -40 build.log && fail "the build"; }
wheel=${WHEEL:-$(echo "$work"/dist/*.whl)}
tools/bin/python - dist/*.tar.gz "$wheel" <<'EOF'
import subprocess, sys, tarfile, zipfile

tracked = set(subprocess.check_output(["git", "-C", "tree", "ls-files"], text=True).splitlines())
archive = {member.name.split("/", 1)[1] for member in tarfile.open(sys.argv[1]) if member.isfile()}
assert archive ^ tracked == {"PKG-INFO"}, archive ^ tracked
wheel = {name for name in zipfile.ZipFile(sys.argv[2]).namelist() if ".dist-info/" not in name and name[-1] != "/"}
package = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
assert package <= wheel, package - wheel
assert sorted(name.split(".")[0] for name in wheel - package) == ["unspool/_choose", "unspool/_native"], wheel - package
print(len(archive), "files in the archive and", len(wheel), "in the wheel")
EOF

step "a record and a spreadsheet, from the wheel and without a compiler"
"${PYTHON:-python3}" -m venv wheel
PATH=$work/wheel/bin install wheel --only-binary :all: "$wheel"
wheel/bin/python tree/tests/product/smoke.py
main_job wheel --model "$extractor"
wheel/bin/python - <<'EOF'
import openpyxl

book = openpyxl.Workbook()
book.active.append(["id", "text"])
book.active.append([1, "Lions, zebras and elephants live on the savanna."])
book.active.append([2, "Fry the onions in butter, then add salt and bake for an hour."])
book.active.append([3, "The zoo has monkeys, tigers and a young giraffe."])
book.save("tickets.xlsx")
EOF
label wheel

step "the same, from a git URL"
environment git "git+file://$work/tree"
main_job git --model "$extractor"
label git
cmp wheel.rows git.rows || fail "the two builds give other probabilities"
diff --recursive cache-wheel/packed cache-git/packed || fail "the two builds pack other bytes"

step "commands that need a missing extra"
echo "Name a colour." >prompts.txt
for number in $(seq 40); do echo "Crate $number holds figs ."; done >text.txt
for number in $(seq 40); do echo "$number,$((number % 7))"; done >moves.csv
fit=(actions fit moves.csv --fps 10 --tolerance 0.5 -o codec.json --plot fit.png)
translate=(generate --model google-t5/t5-small --beams 4 "translate English to German: The house is small.")
train=(workspace train --model "$small" --text text.txt --window 16 -o workspace)
names_extra server serve --model "$small" --port 0
names_extra plot "${fit[@]}"
names_extra torch "${translate[@]}"
names_extra torch "${train[@]}"
names_extra ray batch prompts.txt -o answers.jsonl --model "$small" --ray auto
names_extra parquet batch prompts.txt -o answers.parquet --model "$small"

[[ -z ${CORE:-} ]] || exit 0

step "the default model, online and offline"
main_job wheel
HF_HUB_OFFLINE=1 main_job wheel

step "the server extra"
follow_advice server
wheel/bin/unspool serve --model "$small" --port 0 2>server.log &
server=$!
until url=$(grep -o 'http://[0-9.:]*' server.log); do
  kill -0 "$server" || { server= && fail "$(cat server.log)"; }
  sleep 0.5
done
wheel/bin/python - "$url" <<'EOF'
import json, sys, urllib.request

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
assert b"playground.js" in fetch(sys.argv[1]).read()
body = json.dumps({"prompt": "The capital of France is", "choice": [" Paris", " Rome"], "temperature": 0}).encode()
assert json.load(fetch(sys.argv[1] + "/v1/completions", body))["choices"][0]["text"] == " Paris"
EOF
kill "$server"
wait "$server" || true
server=

step "the plot extra"
follow_advice plot
wheel/bin/unspool "${fit[@]}"
test -s fit.png

step "the parquet extra"
follow_advice parquet
wheel/bin/unspool batch prompts.txt -o answers.parquet --model "$small" --max-tokens 4

step "the torch extra"
follow_advice torch torch==2.13.0
wheel/bin/unspool "${translate[@]}" | grep Haus
wheel/bin/unspool "${train[@]}"

# Ray is never started here: it tries outside addresses on its own.
step "the ray extra"
follow_advice ray
wheel/bin/python -c 'import ray.data, ray.serve; from unspool.cluster import application'
wheel/bin/unspool batch --help | grep -e --workers

wheel/bin/python -m pip check
step "all passed"
