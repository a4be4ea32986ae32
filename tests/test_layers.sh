#!/bin/sh
# Each layer of lib/ uses only those below it, and the programs and the Python extension use only
# the public API. Runs in the build directory.
set -eu
top=${srcdir:?}

layers="base storage kernel dict io ipc replay train mpi"
may_call_linux="base storage ipc"
linux_calls="accept4 copy_file_range epoll_.* eventfd fallocate getauxval getdents getrandom madvise
    memfd_create mremap pipe2 ppoll prctl renameat2 sched_.etaffinity sync_file_range syncfs
    syscall"

fail() {
    echo "FAILED: $*"
    exit 1
}

# Lines of "header, file", for the directory $1.
includes_in() {
    (cd "$top" && grep -r --include='*.[ch]' --include='*.cu' '^ *# *include *["<]' "$1") |
        sed 's/^\([^:]*\):[^"<]*["<]\([^">]*\).*/\2 \1/'
}

# Make does not build the extension, so it is judged by its text. Without a header of lib/ it can
# see no private field, and a private function would have to be named.
grep -rniE --include='*.[ch]' '\btdi_' "$top/python/src" && fail "the extension uses private names"
includes_in python/src | while read -r header file; do
    case $header in *..*) fail "$file includes $header, from outside its folder" ;; esac
    [ ! -e "$top/lib/$header" ] || fail "$file includes $header, which is not public"
done

# tdi_x and tdict_x would be taken for one thing.
functions() { grep -rohE --include='*.[ch]' "\b$1_[a-z0-9_]+\(" "$top/$2" | sed "s/^$1_//; s/_\?($//" | sort -u; }
twice=$({ functions tdi lib && functions tdict include; } | sort | uniq -d)
[ -z "$twice" ] || fail "private and public functions share these names: $twice"

# By source, since one that was renamed or removed leaves its object behind.
objects_in() {
    (cd "$top" && find "$1" -name '*.c') | while read -r source; do
        at=${source%/*} name=${source##*/}
        for object in "$at/${name%c}o" "$at"/*-"${name%c}o" "$at"/.libs/*-"${name%c}o"; do
            [ ! -f "$object" ] || echo "$object"
        done
    done
}

# Lines of "symbol, file". $1 is a directory, and $2 an option of nm's.
symbols_in() {
    objects_in "$1" | xargs -r "${NM:-nm}" -A -P -g "$2" | awk '{ sub(/:$/, "", $1); print $2, $1 }'
}

# Lines of "what is known, rank of the layer, header or symbol, file". Programs come above all.
facts() {
    rank=0
    for layer in $layers; do
        rank=$((rank + 1))
        echo "layer $rank $layer"
        case " $may_call_linux " in *" $layer "*) echo "linux $rank" ;; esac
        symbols_in "lib/$layer" --defined-only | sed "s/^/defines $rank /"
        symbols_in "lib/$layer" --undefined-only | sed "s/^/uses $rank /"
        includes_in "lib/$layer" | sed "s/^/includes $rank /"
    done
    for at in $(cd "$top" && find examples tools -name '*.c' -exec dirname {} + | sort -u); do
        symbols_in "$at" --undefined-only | sed "s/^/uses program /"
    done
    { includes_in examples && includes_in tools; } | sed "s/^/includes program /"
    (cd "$top/lib" && printf '%s\n' */) | sed 's,^\(.*\)/,directory - \1,'
}

# shellcheck disable=SC2086 # a list of words
facts | awk -v linux_call="^($(printf '%s|' $linux_calls)-)(64)?\$" '
    function fail(message) { print "FAILED: " message; failed = 1 }
    function check(verb, rank, what, file, owner) {
        if (rank == "program" && owner && (verb == "includes" || what !~ /^tdict_/))
            fail(file " " verb " " what ", which is not public")
        else if (rank != "program" && owner + 0 > rank + 0)
            fail(file " " verb " " what ", which is in the higher layer " name[owner])
    }
    $1 == "layer" { rank_of[$3] = $2; name[$2] = $3 }
    $1 == "linux" { may_call_linux[$2] = 1 }
    $1 == "defines" { defined_in[$3] = $2; built[$2] = 1 }
    $1 == "uses" || $1 == "includes" { later[++count] = $0 }
    $1 == "directory" && !($3 in rank_of) { fail("lib/" $3 " has no place among the layers") }
    END {
        for (rank in name)
            if (!built[rank] && name[rank] != "mpi")
                fail("found no objects of lib/" name[rank])
        for (i = 1; i <= count; i++) {
            split(later[i], fact)
            if (fact[1] == "includes") {
                sub(/^(\.\.\/)*(lib\/)?/, "", fact[3])
                split(fact[3], path, "/")
                check(fact[1], fact[2], fact[3], fact[4], rank_of[path[1]])
                continue
            }
            check(fact[1], fact[2], fact[3], fact[4], defined_in[fact[3]])
            if (fact[3] ~ linux_call && fact[2] != "program" && !may_call_linux[fact[2]])
                fail(fact[4] " uses " fact[3] ", which only Linux has")
        }
        print count " uses and includes checked"
        exit failed
    }'
