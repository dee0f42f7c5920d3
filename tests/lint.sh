#!/usr/bin/env bash
# Checks the format and the lint of every source file. It needs the build that tests/run.sh makes.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${NDTRACE_BUILD:-build}
failed=()

# check PATTERNS COMMAND... runs the command on the files that match, if there are any.
check() {
  local patterns file files=()
  read -ra patterns <<<"$1"
  shift
  while IFS= read -rd '' file; do
    [[ ! -f $file ]] || files+=("$file")
  done < <(git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}")
  ((${#files[@]} == 0)) || "$@" "${files[@]}" || failed+=("$1")
}

check '*.cc *.h *.cu' clang-format --dry-run --Werror
check '*.py' black --quiet --check --diff
check '*.py' flake8
check '*.py :!tests' mypy
check '*.sh .ci/run deploy/package/debian/p*' shellcheck
# A Node that is not Debian's does not look for Debian's modules by itself.
NODE_PATH=/usr/share/nodejs check '*.js' eslint --format unix --max-warnings 0
check 'daemon/output/page/*.js' tsc --allowJs --checkJs --noEmit --skipLibCheck --target es2020

# One unit a library, as it was compiled, which parses the heavy headers once. Huge pages save a tenth of the time.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
jq -r '.[].file | select(endswith(".pb.cc") | not)' "$build/compile_commands.json" | sort -u |
  xargs -d '\n' -n 1 -P "$(nproc)" "${NDTRACE_DEPS:-.deps}/tidy/bin/clang-tidy" --quiet -p "$build" \
    --config-file=.clang-tidy --extra-arg=-Wno-everything --extra-arg=-Wthread-safety \
    2> >(grep -v ' generated\.$' >&2) || failed+=(clang-tidy)

if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
