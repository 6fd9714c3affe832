#!/usr/bin/env bash
# Runs the last commit's tests against build/ on an H200, at the cost of the owner in build.toml.
# The job gets the files through a bucket, and no token. Arguments go to `hf jobs run`.
set -euo pipefail
cd "$(dirname "$0")/.."

owner=$(sed -n 's|^repo-id *= *"\([^/]*\)/.*|\1|p' build.toml)
job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
git archive --output "$job/source.tar" HEAD
tar -cf "$job/build.tar" build

# Without the check for a GPU, the tests would pass under Triton's interpreter.
hf jobs run --namespace "${owner:?build.toml has no repo-id}" --flavor h200 --timeout 45m \
  --volume "$job:/job" "$@" python:3.12 bash -euc '
    mkdir /project && cd /project
    tar -xf /job/source.tar && tar -xf /job/build.tar
    make .venv/installed
    .venv/bin/python -c "import torch; torch.zeros(1).cuda()"
    make test WORKERS=8 ARGS=--variants=build'
