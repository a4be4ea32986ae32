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

dnl TDICT_OPTIONAL(option, VARIABLE, module, what it is for)
AC_DEFUN([TDICT_OPTIONAL], [
    AC_ARG_WITH([$1], [AS_HELP_STRING([--without-$1], [do without $3, which $4 need])], [], [with_$1=auto])
    have_$1=no
    AS_IF([test "$with_$1" != no],
          [PKG_CHECK_MODULES([$2], [$3],
                             [have_$1=yes
                              AC_DEFINE([HAVE_$2])],
                             [AS_IF([test "$with_$1" = yes], [AC_MSG_ERROR([$3 was not found])])])])])

TDICT_OPTIONAL([zlib], [ZLIB], [zlib], [deflated archives])
TDICT_OPTIONAL([lz4], [LZ4], [liblz4], [snapshots])
TDICT_OPTIONAL([check], [CHECK], [check >= 0.15], [the tests])
AS_IF([test "$have_zlib" = yes], [PRIVATE_MODULES="$PRIVATE_MODULES zlib"])
AS_IF([test "$have_lz4" = yes], [PRIVATE_MODULES="$PRIVATE_MODULES liblz4"])
AC_SUBST([PRIVATE_MODULES])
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
  deflate:   $have_zlib (zlib)
  snapshots: $have_lz4 (liblz4)
  tests:     $have_check
])
