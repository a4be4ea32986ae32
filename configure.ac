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
AC_SUBST([enable_shared])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AS_CASE([$host_os], [linux*], [], [AC_MSG_ERROR([libtdict needs Linux])])
AC_SEARCH_LIBS([pthread_create], [pthread])
AC_SEARCH_LIBS([shm_open], [rt])
AC_SEARCH_LIBS([hypotl], [m])
AC_SEARCH_LIBS([dlopen], [dl])
PKG_CHECK_MODULES([JSON_C], [json-c >= 0.13])
PKG_CHECK_MODULES([ZLIB], [zlib >= 1.2.9])

dnl TDICT_OPTIONAL(option, VARIABLE, module, what it is for)
AC_DEFUN([TDICT_OPTIONAL], [
    AC_ARG_WITH([$1], [AS_HELP_STRING([--without-$1], [do without $3, which $4 need])], [], [with_$1=auto])
    have_$1=no
    AS_IF([test "$with_$1" != no],
          [PKG_CHECK_MODULES([$2], [$3],
                             [have_$1=yes
                              AC_DEFINE([HAVE_$2])],
                             [AS_IF([test "$with_$1" = yes], [AC_MSG_ERROR([$3 was not found])])])])])

TDICT_OPTIONAL([lz4], [LZ4], [liblz4], [snapshots])
TDICT_OPTIONAL([lzma], [LZMA], [liblzma], [lzma archives])
TDICT_OPTIONAL([check], [CHECK], [check >= 0.15], [the tests])

dnl Debian's libbz2 has no pkg-config file.
AC_ARG_WITH([bzip2], [AS_HELP_STRING([--without-bzip2], [do without libbz2, which bzip2 archives need])],
            [], [with_bzip2=auto])
have_bzip2=no
AS_IF([test "$with_bzip2" != no],
      [AC_CHECK_HEADER([bzlib.h], [AC_CHECK_LIB([bz2], [BZ2_bzDecompress], [have_bzip2=yes])])])
AS_IF([test "$have_bzip2" = yes], [AC_DEFINE([HAVE_BZIP2]) BZIP2_LIBS=-lbz2],
      [test "$with_bzip2" = yes], [AC_MSG_ERROR([libbz2 was not found])])
AC_SUBST([BZIP2_LIBS])

AC_ARG_VAR([MPI_MODULE], [the pkg-config name of MPI; the default is the first of mpi-c, ompi-c and mpich])
for module in mpi-c ompi-c mpich; do
    AS_IF([test -z "$MPI_MODULE"], [PKG_CHECK_EXISTS([$module], [MPI_MODULE=$module])])
done
: "${MPI_MODULE:=mpi-c}"
AC_ARG_WITH([mpi], [AS_HELP_STRING([--without-mpi], [do not build libtdict-mpi])], [], [with_mpi=auto])
have_mpi=no
AS_IF([test "$with_mpi" != no],
      [PKG_CHECK_MODULES([MPI], [$MPI_MODULE], [have_mpi=yes],
                         [AS_IF([test "$with_mpi" = yes], [AC_MSG_ERROR([MPI was not found])])])])
AC_SUBST([have_mpi])
AM_CONDITIONAL([HAVE_MPI], [test "$have_mpi" = yes])

AS_IF([test "$have_lz4" = yes], [PRIVATE_MODULES="$PRIVATE_MODULES liblz4"])
AS_IF([test "$have_lzma" = yes], [PRIVATE_MODULES="$PRIVATE_MODULES liblzma"])
AC_SUBST([PRIVATE_MODULES])
AM_CONDITIONAL([HAVE_CHECK], [test "$have_check" = yes])

dnl The driver is found at run time, and the kernels come compiled, so there is nothing to look for.
AC_ARG_WITH([cuda], [AS_HELP_STRING([--without-cuda], [never load the CUDA driver])], [], [with_cuda=yes])
AS_IF([test "$with_cuda" != no], [AC_DEFINE([HAVE_CUDA])])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [make compiler warnings errors])])
WARNING_FLAGS="-Wall -Wextra -Wshadow -Wformat=2 -Wvla"
AC_MSG_CHECKING([whether $CC takes a variable with a cleanup for unused])
given_cflags=$CFLAGS
CFLAGS="$CFLAGS -Werror=unused-variable"
AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[void drop(int *);]], [[__attribute__((cleanup(drop))) int held = 0;]])],
                  [AC_MSG_RESULT([no])],
                  [AC_MSG_RESULT([yes])
                   WARNING_FLAGS="$WARNING_FLAGS -Wno-unused-variable"])
CFLAGS=$given_cflags
AS_IF([test "$enable_werror" = yes], [WARNING_FLAGS="$WARNING_FLAGS -Werror"])
AC_SUBST([WARNING_FLAGS])

AC_CONFIG_FILES([Makefile lib/tdict.pc lib/mpi/tdict-mpi.pc
                 lib/tdict-config.cmake lib/tdict-config-version.cmake])
AC_OUTPUT

AC_MSG_RESULT([
  libtdict $VERSION

  prefix:    $prefix
  compiler:  $CC $CFLAGS
  libraries: shared $enable_shared, static $enable_static
  bzip2:     $have_bzip2 (libbz2)
  lzma:      $have_lzma (liblzma)
  snapshots: $have_lz4 (liblz4)
  GPUs:      $with_cuda (the CUDA driver, loaded at run time)
  MPI:       $have_mpi (libtdict-mpi, on $MPI_MODULE)
  tests:     $have_check
])
