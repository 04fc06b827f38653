# Sourced by the GPU's scripts: runs of pytest side by side, each with a log in the folder $1.
set -uo pipefail
tests=$(realpath "$(dirname "$0")/../tests")
gpu=$tests/gpu
cd "${1:-$(mktemp -d)}" || exit # also so that the source cannot stand in for the wheel

# Where torch is installed read-only and without bytecode, each test's job would compile it anew.
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$PWD/bytecode}
unset PYTHONDONTWRITEBYTECODE

pytest=(python3 -m pytest -v --device cuda --frameworks torch)
status=0
lanes=()

# lane NAME COMMAND...
lane() {
  "${@:2}" >"$1.log" 2>&1 &
  lanes+=("$!:$1")
}

finish_lanes() {
  for each in "${lanes[@]}"; do
    wait "${each%%:*}" || status=1
    echo "${each#*:}: $(tail -n 1 "${each#*:}.log")"
    grep -E "^(FAILED|ERROR) " "${each#*:}.log"
  done
  lanes=()
}
