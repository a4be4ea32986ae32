#!/bin/sh
# libtdict-mpi and its programs, under mpirun. Runs in the build directory. With a number, it runs
# only the tests, on that many ranks.
set -eu
top=$(cd "${srcdir:?}" && pwd)

skip() {
    echo "SKIPPED test_mpi.sh: $*"
    exit 77
}

grep -q '^HAVE_MPI_TRUE=.#' config.log && skip "the build has no MPI"
command -v mpirun >/dev/null || skip "there is no mpirun"

# shellcheck source=tests/mpi/settings
. "$top/tests/mpi/settings"
export LSAN_OPTIONS="suppressions=$top/tests/mpi/leaks:print_suppressions=0"

run() {
    echo "== $*"
    timeout --kill-after=10 600 "$@" </dev/null
}

run mpirun -n "${1:-4}" tests/test_mpi
[ $# = 0 ] || exit 0
run mpirun -n 5 tests/test_mpi
run mpirun -n 2 tests/test_mpi

# These unload Open MPI's plug-ins, and only the slow unwinder gets from there to a name.
LSAN_OPTIONS=$LSAN_OPTIONS:fast_unwind_on_malloc=0
run examples/cartpole_mpi
run mpirun -n 4 examples/cartpole_mpi
run mpirun -n 2 examples/mpibench --quick
