# awk -v into=FOLDER -f extract.awk PAGE [HARNESS]: write the page's code blocks to files.
#
#   NAME.c        a C block that has a main(); NAME.cpp likewise
#   harness.c     HARNESS, with each of the other C blocks in place of the line @NAME@
#   NAME.promise  a text block, or the comment after a printf() or puts(): what those must print
#   NAME.build    an sh block that has a file name, and so does not run by itself
#   NAME.sh, NAME.console
#
# A block is named after the heading above it: "a-pool", then "a-pool-2". One whose fence gives it
# a file name belongs to a Python example, and is left to python/tests/test_docs.py.

function complain(where, what) {
    print where ": " what >"/dev/stderr"
    failed = 1
}

function write(file, text) {
    printf "%s", text >(into "/" file)
    close(into "/" file)
}

function line_mark(number, file) {
    return "#line " number " \"" file "\"\n"
}

function end_block(    name) {
    name = heading (++blocks[heading, language] > 1 ? "-" blocks[heading, language] : "")
    if (is_named) {
        if (language == "sh")
            write(name ".build", body)
    } else if (language ~ /^(c|cpp)$/ && body ~ /(^|\n)int main\(/) {
        write(name "." language, line_mark(start + 1, FILENAME) body)
    } else if (language == "c") {
        fragment[name] = line_mark(start + 1, FILENAME) body
        unused[name] = FILENAME ":" start
    } else if (language == "text") {
        write(name ".promise", body)
    } else if (language == "sh" || language == "console") {
        write(name "." language, body)
    } else if (language !~ /^(python|json|math|cmake|diagram)$/) {
        complain(FILENAME ":" start, "no test knows the language '" language "'")
    }
    start = 0
}

FILENAME != ARGV[1] {
    if (FNR == 1)
        harness = line_mark(1, FILENAME)
    if ($0 !~ /^ *@[a-z0-9_-]+@$/) {
        harness = harness $0 "\n"
        next
    }
    gsub(/[ @]/, "")
    if (!($0 in fragment))
        complain(FILENAME ":" FNR, ARGV[1] " has no C fragment called " $0)
    harness = harness fragment[$0] line_mark(FNR + 1, FILENAME)
    delete unused[$0]
    next
}

/^ *```/ {
    if (start) {
        end_block()
    } else {
        start = FNR
        language = substr($1, 4)
        is_named = NF > 1
        body = ""
    }
    next
}

start {
    body = body $0 "\n"
    if (language ~ /^(c|cpp)$/ && /(printf|puts)\(.*; +\/\* .* \*\/$/) {
        sub(/.*; +\/\* /, "")
        sub(/( \.\.\.)? \*\/$/, "")
        write("line-" FNR ".promise", $0)
    }
    next
}

/^#+ / {
    heading = tolower($0)
    sub(/^#+ ([0-9]+\. )?/, "", heading)
    gsub(/[^a-z0-9_ -]/, "", heading)
    gsub(/ /, "-", heading)
}

END {
    if (start)
        complain(ARGV[1] ":" start, "this block never ends")
    for (name in unused)
        complain(unused[name], "nothing runs this C block; give it a main(), or put @" name "@" \
                 " in the page's harness in tests/docs")
    if (harness)
        write("harness.c", harness)
    exit failed
}
