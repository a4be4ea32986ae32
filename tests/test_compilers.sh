#!/bin/sh
# With GCC and with clang, in C and in C++: an ignored status and a write through tdict_const_data()
# are reported, and nothing else is. Runs in the build directory.
set -eu
top=${srcdir:?}

fail() {
    echo "FAILED with $compiler: $*"
    exit 1
}

# compile STATEMENT
compile() {
    # shellcheck disable=SC2086 # a list of words
    printf '#include <tdict/tdict.h>\nvoid f(tdict *td) { %s; }\n' "$1" |
        $compiler -Wall -Wextra -pedantic -Werror -I"$top/include" -fsyntax-only - 2>&1
}

# refuses STATEMENT WORDS
refuses() {
    ! said=$(compile "$1") || fail "it accepts $1"
    echo "$said" | grep -qE "$2" || fail "$said"
}

for compiler in 'gcc -x c -std=c11' 'g++ -x c++ -std=c++11' 'clang -x c -std=c11' \
    'clang++ -x c++ -std=c++11'; do
    command=${compiler%% *}
    if ! command -v "$command" >/dev/null; then
        echo "SKIPPED $command: it is not installed"
        continue
    fi
    compile '(void)tdict_zero_(td); if (tdict_lock(td)) return' || fail "it warns of a used status"
    case $command-$("$command" -dumpversion) in
    gcc-[89]* | gcc-10*) echo "SKIPPED ignored statuses in C: they need GCC 11" ;;
    *) refuses 'tdict_zero_(td)' unused-result ;;
    esac
    refuses 'void *p = tdict_const_data(td, TDICT_ROOT, TDICT_BOOL); (void)p' 'discard|conversion|cannot initialize'
done

# A handle that tdict.hpp cannot drop would be found only by its first user.
compiler=tdict.hpp
cd "$top/include/tdict"
grep -hoE --exclude=mpi.h 'void tdict_\w*release\(tdict' ./*.h | sed 's/^void //; s/(.*//' |
    while read -r release; do
        grep -qF "$release(it)" tdict.hpp || fail "its releaser lacks $release"
    done
