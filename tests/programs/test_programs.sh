#!/bin/sh
# The programs, as a user runs them; and the shared library's symbols. Runs in the build directory.
set -eu
top=${srcdir:?}
bench=examples/tdbench

fail() {
    echo "test_programs.sh: $*" >&2
    exit 1
}

# expect COUNT PATTERN COMMAND...: the command succeeds, and COUNT lines of its output match.
expect() {
    count=$1 pattern=$2
    shift 2
    output=$("$@") || fail "'$*' failed"
    found=$(echo "$output" | grep -cE -- "$pattern") || true
    [ "$found" = "$count" ] || fail "'$*' printed $found lines like '$pattern', not $count: $output"
}

# refuse STATUS WORDS COMMAND...: the command exits with STATUS, and says WORDS.
refuse() {
    wanted=$1 words=$2 status=0
    shift 2
    output=$("$@" 2>&1) || status=$?
    [ "$status" = "$wanted" ] || fail "'$*' exited with $status, not $wanted"
    echo "$output" | grep -qF -- "$words" || fail "'$*' did not say '$words': $output"
}

expect 1 '^the poles stay up$' examples/cartpole
refuse 2 "usage: cartpole" examples/cartpole none

expect 1 '^20 batches reached (ram|cuda:0) from' examples/upload
expect 1 '^the loss fell$' examples/recommender
"$top/lib/kernel/gpu/make-ptx" --check

cases=$("$bench" --list | wc -l)
expect $((2 * cases)) '^[a-z_]+ +(shm|memmap) +[0-9.]+ [num]?s .* yes$' "$bench" --quick
expect $((2 * cases)) '"median_ns": [0-9.]+, "floor_ns": (null|[0-9.]+), "verified": true.*"rows": 2000,' \
    "$bench" --quick --json --input "$top/tests/data/cartpole"
expect 2 '^(zero_row,heap,[0-9.]+,|zero_large,heap,[0-9.]+,[0-9.]+),true,[0-9]+,[0-9]+,3,1,' \
    "$bench" --quick --csv --case zero_row --case zero_large --backend heap --threads 1
expect 3 '"verified": true.*"workers": 3}' \
    "$bench" --quick --json --backend shm --workers 3 --case round_trip --case pool_sample --case pool_extend
expect 2 '"verified": true.*"workers": 4, "bytes_per_step": [0-9]{4}\.[0-9]}' \
    "$bench" --quick --json --case replay_frames
expect 1 '^usage: tdbench' "$bench" --help
refuse 2 "no case is called 'nothing'" "$bench" --case nothing
refuse 2 "no backend is called 'tape'" "$bench" --backend tape
refuse 2 "--threads takes a number" "$bench" --threads many
refuse 1 "4 of 6 results were wrong" tests/broken_tdbench --quick \
    --case view_row --case zero_large --case fork_zero_sub
refuse 1 "no/such/path: cannot open" "$bench" --input no/such/path
refuse 1 "not a tdict file" "$bench" --input "$top/LICENSE"

# exports LIBRARY HEADER...: its public symbols are the functions that they declare.
exports() {
    library=lib/.libs/$1.so
    shift
    if [ ! -e "$library" ]; then
        echo "SKIPPED the exported symbols: there is no $library in this build"
        return
    fi
    declared=$(sed -n 's/^TDICT_\(API\|INLINE_\) [^(]*\(tdict_[a-z_]*\)(.*/\2/p' "$@" | sort)
    exported=$(nm -D --defined-only "$library" | sed -n 's/.* [A-Z] \(.*\)@@TDICT_[^P].*/\1/p' |
        grep -v '^TDICT_' | sort)
    [ "$declared" = "$exported" ] || fail "$library and its headers have different functions"
}

# shellcheck disable=SC2046 # one word for each header
exports libtdict $(sed -n "s|^#include <\(tdict/.*\)>|$top/include/\1|p" "$top/include/tdict/tdict.h")
exports libtdict-mpi "$top/include/tdict/mpi.h"
if [ -e lib/.libs/libtdict.so ] && readelf -d lib/.libs/libtdict.so | grep -q 'NEEDED.*mpi'; then
    fail "libtdict itself links MPI"
fi
