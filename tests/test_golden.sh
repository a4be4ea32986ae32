#!/bin/sh
# No golden file has changed, a test opens each, and every version of a stored format has one.
set -eu
cd "$(dirname "$0")/.."
sums=tests/data/golden.sha256

fail() {
    echo "test_golden.sh: $*" >&2
    exit 1
}

sha256sum --check --quiet --strict $sums || fail "a golden file has changed; restore it"

while read -r _ path; do
    grep -rqF --include='*.c' --include='*.py' "\"${path##*/}\"" tests python/tests ||
        fail "no test opens $path"
done <$sums

constants=$(grep -rhoE --include='*.[ch]' '\b[A-Z0-9_]+_VERSION( = | +)[0-9]+' lib | tr -d =)
echo "$constants" | while read -r constant newest; do
    case $constant in
    TDI_FORMAT_VERSION) format=native ;;
    TDI_SNAPSHOT_VERSION) format=snapshot ;;
    TDI_RING_VERSION) format=replay ;;
    STATE_VERSION) format=optimizer ;;
    MANIFEST_VERSION) format=manifest ;;
    TDI_POOL_CONTROL_VERSION) continue ;;       # a pool's segment is never stored
    TDI_QUEUE_VERSION) continue ;;              # nor is a queue's
    ZIP64_VERSION | NEWEST_VERSION) continue ;; # of other projects' formats
    *) fail "say here which golden files go with '$constant'" ;;
    esac
    for version in $(seq "$newest"); do
        grep -q "/$format-v$version\." $sums ||
            fail "$constant is $newest, but $sums has no $format-v$version file"
    done
done
