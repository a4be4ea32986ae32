/* The tdict command's options, and the table of its subcommands. */
#include "tool.h"

#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>

static const char usage[] =
    "usage: tdict COMMAND [OPTION]... [PATH]...\n"
    "Look into, compare and convert saved tensordicts, and watch live ones.\n"
    "\n"
    "  ls PATH           the tree of keys, with dtypes, shapes and sizes\n"
    "  show PATH [KEY]...   values\n"
    "  stats PATH [KEY]...  each leaf's min, max, mean, std, and zeros, NaNs and infinities\n"
    "  diff PATH PATH    what differs, whatever the two formats\n"
    "  verify PATH...    read everything, and check every checksum\n"
    "  convert FROM TO   save in the format that TO's ending selects: .tdict, .safetensors,\n"
    "                    .npy, .npz, .tdz, .consolidated, .lz4, or / for a memmap directory\n"
    "  top [NAME]...     watch named replay buffers, queues, boards and pools; q quits\n"
    "  shm               list this user's named segments and pools, with their kinds\n"
    "  gc                remove the segments that no process uses\n"
    "\n"
    "A PATH is in any of those formats, or is shm:NAME for a live segment. A KEY is next/obs.\n"
    "\n"
    "  -k, --key KEY       only this entry; repeatable\n"
    "  -r, --rows A:B      only these rows, as in Python; or one row, A\n"
    "      --batch-dims N  take the leaves' first N dims as the batch size\n"
    "      --skip-pickles  leave out Python pickles, which are never loaded\n"
    "      --json          ls, shm, top: print JSON\n"
    "      --checksum      ls: add each leaf's CRC-32\n"
    "      --limit N       show: at most N values of each leaf (default: 1000; 0 for all)\n"
    "      --rtol X, --atol X  diff: allow |a - b| <= atol + rtol * |b|\n"
    "  -f, --format NAME   convert: native, memmap, consolidated, tdz, safetensors, npy, npz, lz4\n"
    "      --deflate       convert: compress an npz or tdz archive\n"
    "      --ragged        convert: write ragged lazy stacks as nested tensors\n"
    "      --drop-metadata convert: leave out the file's metadata\n"
    "  -n, --no-clobber    convert: fail if TO exists\n"
    "  -d, --delay SECONDS top: the time between frames (default: 1)\n"
    "  -n, --iterations N  top: stop after N frames (default: 0, for never)\n"
    "  -q, --quiet         diff, verify, convert, gc: print only errors and warnings\n"
    "  -h, --help, --version\n"
    "\n"
    "The exit status is 0 for success, 1 for failure and 2 for bad options; for diff it is\n"
    "0 for the same, 1 for different and 2 for any trouble.\n";

static const struct option options[] = {
    {"key", required_argument, NULL, 'k'},
    {"rows", required_argument, NULL, 'r'},
    {"batch-dims", required_argument, NULL, 'B'},
    {"skip-pickles", no_argument, NULL, 'P'},
    {"json", no_argument, NULL, 'J'},
    {"checksum", no_argument, NULL, 'C'},
    {"limit", required_argument, NULL, 'L'},
    {"rtol", required_argument, NULL, 'R'},
    {"atol", required_argument, NULL, 'A'},
    {"format", required_argument, NULL, 'f'},
    {"deflate", no_argument, NULL, 'D'},
    {"ragged", no_argument, NULL, 'G'},
    {"drop-metadata", no_argument, NULL, 'M'},
    {"no-clobber", no_argument, NULL, 'n'},
    {"delay", required_argument, NULL, 'd'},
    {"iterations", required_argument, NULL, 'I'},
    {"quiet", no_argument, NULL, 'q'},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, 'V'},
    {0},
};

#define SHORT_OPTIONS ":k:r:f:d:qhn"
#define OPENING "krBP"

static const struct command {
    const char *name;
    command_fn *run;
    int fewest_paths, most_paths;
    bool takes_keys; /* after its path */
    const char *options;
} commands[] = {
    {"ls", list_entries, 1, 1, true, OPENING "JC"},
    {"show", show_values, 1, 1, true, OPENING "L"},
    {"stats", show_stats, 1, 1, true, OPENING},
    {"diff", diff, 2, 2, false, OPENING "RAq"},
    {"verify", verify, 1, INT_MAX, false, "Pq"},
    {"convert", convert, 2, 2, false, OPENING "fDGMnq"},
    {"top", top, 0, INT_MAX, false, "JdI"},
    {"shm", list_segments, 0, 0, false, "J"},
    {"gc", collect_garbage, 0, 0, false, "q"},
};

static double parse_number(const char *option, const char *text, double most, bool whole)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= 0 && value <= most) || (whole && value != floor(value)))
        quit(EXIT_USAGE, "--%s takes a %snumber from 0 to %g, not '%s'", option,
             whole ? "whole " : "", most, text);
    return value;
}

static void parse_rows(request *asked, const char *text)
{
    char *end;
    errno = 0;
    asked->has_rows = true;
    asked->first_row = strtoll(text, &end, 10);
    bool is_range = *end == ':', has_start = end != text;
    asked->one_row = !is_range;
    if (is_range && *++end)
        asked->end_row = strtoll(end, &end, 10);
    else
        asked->end_row = is_range || asked->first_row == -1 || asked->first_row == TDICT_END
                             ? TDICT_END
                             : asked->first_row + 1;
    if (*end || errno || !(is_range || has_start))
        quit(EXIT_USAGE, "--rows takes a row or a range such as 10:20, not '%s'", text);
}

static void add_key(request *asked, char *text)
{
    asked->keys = reallocate(asked->keys, asked->key_count, sizeof *asked->keys);
    asked->keys[asked->key_count++] = parse_key(text);
}

__attribute__((noreturn)) static void finish(int status)
{
    if (fflush(stdout) || ferror(stdout))
        quit(failure_status, "cannot write the output");
    exit(status);
}

static void apply_option(request *asked, int option)
{
    switch (option) {
    case 'k':
        add_key(asked, optarg);
        break;
    case 'r':
        parse_rows(asked, optarg);
        break;
    case 'B':
        asked->batch_dims = (int)parse_number("batch-dims", optarg, TDICT_MAX_RANK, true);
        break;
    case 'L':
        asked->limit = (int64_t)parse_number("limit", optarg, 1e18, true);
        break;
    case 'R':
        asked->rtol = parse_number("rtol", optarg, INFINITY, false);
        break;
    case 'A':
        asked->atol = parse_number("atol", optarg, INFINITY, false);
        break;
    case 'd':
        asked->delay = parse_number("delay", optarg, 86400, false);
        break;
    case 'I':
        asked->frames = (int64_t)parse_number("iterations", optarg, 1e18, true);
        break;
    case 'f':
        if (tdict_format_from_name(optarg, &asked->format))
            quit(EXIT_USAGE, "%s", tdict_last_error());
        break;
    case 'h':
        printf("%s", usage);
        finish(EXIT_SUCCESS);
    case 'V':
        printf("tdict (libtdict) %s\n", tdict_version());
        finish(EXIT_SUCCESS);
    default:
        asked->skip_pickles |= option == 'P';
        asked->json |= option == 'J';
        asked->checksum |= option == 'C';
        asked->deflate |= option == 'D';
        asked->ragged |= option == 'G';
        asked->drop_metadata |= option == 'M';
        asked->no_clobber |= option == 'n';
        asked->quiet |= option == 'q';
    }
}

static const struct command *find_command(const char *name)
{
    for (size_t i = 0; name && i < COUNT(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
    if (!name) {
        fprintf(stderr, "%s", usage);
        exit(EXIT_USAGE);
    }
    quit(EXIT_USAGE, "there is no command '%s'; try 'tdict --help'", name);
}

/* getopt_long() would print the word with its control characters. */
static void refuse_option(int fault, const char *word)
{
    const char letter[] = {'-', (char)optopt, '\0'};
    bool is_long = strncmp(word, "--", 2) == 0;
    quit(EXIT_USAGE, "'%s' %s; try 'tdict --help'", is_long ? word : letter,
         fault == ':' ? "needs a value" : "is not an option");
}

/* There -n takes a number, as in top(1). Elsewhere it takes nothing, as in cp(1). */
static bool command_is_top(int argc, char **argv)
{
    while (getopt_long(argc, argv, "+" SHORT_OPTIONS, options, NULL) != -1)
        continue;
    bool is = optind < argc && strcmp(argv[optind], "top") == 0;
    optind = 0; /* start again */
    return is;
}

static const struct command *parse_arguments(int argc, char **argv, request *asked)
{
    bool given[UCHAR_MAX + 1] = {0};
    const char *letters = command_is_top(argc, argv) ? SHORT_OPTIONS ":" : SHORT_OPTIONS;
    for (int option, at = 1; (option = getopt_long(argc, argv, letters, options, NULL)) != -1;
         at = optind) {
        if (option == 'n' && optarg)
            option = 'I';
        if (option == '?' || option == ':')
            refuse_option(option, optind > at ? argv[optind - 1] : "");
        apply_option(asked, option);
        given[option] = true;
    }
    const struct command *command = find_command(argv[optind]);
    for (const struct option *it = options; it->name; it++)
        if (given[it->val] && !strchr(command->options, it->val))
            quit(EXIT_USAGE, "--%s does not go with '%s'", it->name, command->name);
    asked->paths = argv + optind + 1;
    asked->path_count = argc - optind - 1;
    for (int i = 1; command->takes_keys && i < asked->path_count; i++)
        add_key(asked, asked->paths[i]);
    if (asked->path_count < command->fewest_paths ||
        (asked->path_count > command->most_paths && !command->takes_keys))
        quit(EXIT_USAGE, "'%s' takes %d path%s; try 'tdict --help'", command->name,
             command->fewest_paths, command->fewest_paths == 1 ? "" : "s");
    return command;
}

int main(int argc, char **argv)
{
    static request asked = {.batch_dims = -1, .limit = 1000, .delay = 1};
    const struct command *command = parse_arguments(argc, argv, &asked);
    if (command->run == diff)
        failure_status = EXIT_TROUBLE_IN_DIFF;
    finish(command->run(&asked));
}
