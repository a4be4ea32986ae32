ACLOCAL_AMFLAGS = -I m4
PUBLIC_CPPFLAGS = -D_GNU_SOURCE -I$(top_srcdir)/include
AM_CPPFLAGS = $(PUBLIC_CPPFLAGS)
AM_CFLAGS = -std=gnu11 $(WARNING_FLAGS) -Wmissing-prototypes

EXTRA_DIST = LICENSE README.md bootstrap docs bench/compare bench/compare.py bench/peer_cases.py \
	bench/files.py bench/peer_worker_cases.py bench/from_python.py bench/vector.py \
	MANIFEST.in pyproject.toml setup.py python
CLEANFILES =

dist-hook:
	find $(distdir)/python \( -name __pycache__ -o -name '*.so' \) -prune -exec rm -rf {} +

include lib/Makefile.am
include tools/Makefile.am
include examples/Makefile.am
include tests/Makefile.am
