ACLOCAL_AMFLAGS = -I m4 --install
PUBLIC_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir)/include
AM_CPPFLAGS = $(PUBLIC_CPPFLAGS)
AM_CFLAGS = -std=gnu11 $(WARNING_FLAGS) -Wmissing-prototypes
# Libtool would compile each file with and without -fPIC, and then put the first in both libraries.
COMPILE_ONCE = --tag=disable-static

EXTRA_DIST = CHANGELOG.md CONTRIBUTING.md LICENSE README.md bench bootstrap docs \
	MANIFEST.in pyproject.toml setup.py python
CLEANFILES =

cmakedir = $(libdir)/cmake/tdict
cmake_DATA = lib/tdict-config.cmake lib/tdict-config-version.cmake

dist-hook:
	find $(distdir)/bench $(distdir)/python \( -name __pycache__ -o -name '*.so' \) \
	    -prune -exec rm -rf {} +

installcheck-local:
	srcdir='$(srcdir)' bindir='$(bindir)' libdir='$(libdir)' includedir='$(includedir)' \
	    pkgconfigdir='$(pkgconfigdir)' CC='$(CC)' CXX='$(CXX)' $(srcdir)/tests/installed/check

include lib/sources.am
include lib/Makefile.am
include lib/mpi/Makefile.am
include tools/Makefile.am
include examples/Makefile.am
include tests/Makefile.am
include docs/Makefile.am
