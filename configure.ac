AC_PREREQ([2.69])
AC_INIT([libtdict],
        m4_esyscmd_s([sed -n 's/^#define TDICT_VERSION "\(.*\)"/\1/p' include/tdict/runtime.h]))
AC_CONFIG_SRCDIR([include/tdict/tdict.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])

AM_INIT_AUTOMAKE([1.14 foreign subdir-objects serial-tests tar-pax -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([libtdict needs Linux])])
AC_SEARCH_LIBS([pthread_create], [pthread])
AC_SEARCH_LIBS([shm_open], [rt])
AC_SEARCH_LIBS([hypotl], [m])
PKG_CHECK_MODULES([JSON_C], [json-c >= 0.15])

AC_ARG_WITH([check],
            [AS_HELP_STRING([--without-check], [do not look for check, which `make check' needs])],
            [], [with_check=auto])
have_check=no
AS_IF([test "$with_check" != no],
      [PKG_CHECK_MODULES([CHECK], [check >= 0.15], [have_check=yes],
                         [AS_IF([test "$with_check" = yes], [AC_MSG_ERROR([check was not found])])])])
AM_CONDITIONAL([HAVE_CHECK], [test "$have_check" = yes])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [make compiler warnings errors])])
WARNING_FLAGS="-Wall -Wextra -Wshadow -Wformat=2 -Wvla"
AS_IF([test "$enable_werror" = yes], [WARNING_FLAGS="$WARNING_FLAGS -Werror"])
AC_SUBST([WARNING_FLAGS])

AC_CONFIG_FILES([Makefile lib/tdict.pc])
AC_OUTPUT

AC_MSG_RESULT([
  libtdict $VERSION

  prefix:    $prefix
  compiler:  $CC $CFLAGS
  libraries: shared $enable_shared, static $enable_static
  tests:     $have_check
])
