ACLOCAL_AMFLAGS = -I m4
AM_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir)/include
AM_CFLAGS = -std=gnu11 $(WARNING_FLAGS) -Wmissing-prototypes

EXTRA_DIST = LICENSE bootstrap
CLEANFILES =

include lib/Makefile.am
include examples/Makefile.am
