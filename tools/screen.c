/* Redrawing a terminal, and waiting for a key. */
#include "tool.h"

#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <termios.h>
#include <unistd.h>

#define GO_HOME "\033[H"
#define CLEAR_LINE "\033[K"
#define CLEAR_BELOW "\033[J"

bool has_screen(void)
{
    const char *type = getenv("TERM");
    return isatty(STDOUT_FILENO) && !(type && strcmp(type, "dumb") == 0);
}

/* The bytes of the first `columns` characters of a line. */
static int bytes_that_fit(const char *line, int columns)
{
    int length = 0;
    while (line[length] != '\n' && (continues_character(line[length]) || columns--))
        length++;
    return length;
}

/* The last row and column stay empty, since writing there makes a terminal scroll or wrap. */
static struct winsize usable_size(void)
{
    struct winsize size = {0};
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) || size.ws_row < 2 || size.ws_col < 2)
        size = (struct winsize){.ws_row = 24, .ws_col = 80};
    return (struct winsize){.ws_row = size.ws_row - 1, .ws_col = size.ws_col - 1};
}

int screen_width(void)
{
    return usable_size().ws_col;
}

void draw_screen(const char *lines)
{
    struct winsize size = usable_size();
    int left = 0;
    for (const char *at = lines; *at; at++)
        left += *at == '\n';
    fputs(GO_HOME, stdout);
    for (int room = size.ws_row; left; left--, room--, lines = strchr(lines, '\n') + 1) {
        if (room == 1 && left > 1) {
            printf("(%d more lines)" CLEAR_LINE "\n", left);
            break;
        }
        printf("%.*s" CLEAR_LINE "\n", bytes_that_fit(lines, size.ws_col), lines);
    }
    fputs(CLEAR_BELOW, stdout);
}

/* The terminal's mode is changed only during this call, and signals are held until it has been
 * restored. So they need no handlers, and no way of ending or stopping leaves the mode changed. */
int await_key(double timeout)
{
    static const int wakers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGWINCH};
    sigset_t held, usual_mask;
    sigemptyset(&held);
    for (size_t i = 0; i < COUNT(wakers); i++)
        sigaddset(&held, wakers[i]);
    struct pollfd watched[] = {{.fd = signalfd(-1, &held, SFD_CLOEXEC), .events = POLLIN},
                               {.fd = -1, .events = POLLIN}};
    if (watched[0].fd < 0)
        quit(failure_status, "cannot wait for signals");
    sigprocmask(SIG_BLOCK, &held, &usual_mask);

    struct termios usual;
    bool has_keys = tcgetpgrp(STDIN_FILENO) == getpgrp() && !tcgetattr(STDIN_FILENO, &usual);
    if (has_keys) {
        struct termios by_key = usual;
        by_key.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        by_key.c_cc[VMIN] = by_key.c_cc[VTIME] = 0;
        tcsetattr(STDIN_FILENO, TCSANOW, &by_key);
        watched[1].fd = STDIN_FILENO;
    }
    unsigned char key = 0;
    poll(watched, COUNT(watched), (int)ceil(1000 * timeout));
    if (watched[1].revents && read(STDIN_FILENO, &key, 1) < 0)
        key = 0;
    if (has_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &usual);
    close(watched[0].fd);
    sigprocmask(SIG_SETMASK, &usual_mask, NULL);
    return key;
}
