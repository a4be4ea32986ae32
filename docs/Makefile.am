EXTRA_DIST += tests/docs

if HAVE_CHECK
TESTS += tests/docs/examples tests/docs/references

# The examples link as an application would: to the shared library, if this build has one.
example_flags = -pedantic-errors $(WARNING_FLAGS) $(PUBLIC_CPPFLAGS) $(CPPFLAGS) $(LDFLAGS) \
	-Llib/.libs -Wl,-rpath,'$(abs_builddir)/lib/.libs'
export EXAMPLE_CC = $(CC) -std=c11 $(example_flags) $(CFLAGS)
export EXAMPLE_CXX = $(CXX) -std=c++17 $(example_flags) $(CXXFLAGS)
export EXAMPLE_LIBS = -ltdict $(lib_libtdict_core_la_LIBADD) $(LIBS)
export EXAMPLE_LZ4 = $(LZ4_LIBS)
if HAVE_MPI
export EXAMPLE_MPI_FLAGS = $(MPI_CFLAGS) -ltdict-mpi $(MPI_LIBS)
else
export EXAMPLE_MPI_FLAGS =
endif
endif

# The headers refer to the manual.
install-data-local:
	for file in $$(cd $(top_srcdir) && find docs -name '*.md' -o -name '*.svg'); do \
	    $(MKDIR_P) '$(DESTDIR)$(docdir)'/"$${file%/*}" && \
	    $(INSTALL_DATA) $(top_srcdir)/"$$file" '$(DESTDIR)$(docdir)'/"$$file" || exit; \
	done

uninstall-local:
	rm -rf '$(DESTDIR)$(docdir)/docs'

doc_DATA = CONTRIBUTING.md LICENSE README.md

DOXYGEN = doxygen
# Of a Python environment that has pytdict, built with MPI, and its extras `torchrl` and `sb3`.
SPHINX_BUILD = sphinx-build

.PHONY: reference c-reference python-reference
reference: c-reference python-reference

c-reference:
	@command -v $(DOXYGEN) >/dev/null || { \
	    echo "The reference needs Doxygen 1.9.2 or newer: apt-get install doxygen" >&2; exit 1; }
	$(AM_V_GEN)rm -rf reference/c && $(MKDIR_P) reference && \
	    SOURCE='$(abs_top_srcdir)' VERSION='$(VERSION)' $(DOXYGEN) $(top_srcdir)/docs/Doxyfile
	@echo "The C reference starts at $(abs_builddir)/reference/c/index.html"

python-reference:
	@command -v $(SPHINX_BUILD) >/dev/null || { \
	    echo "The reference needs Sphinx and pytdict: pip install sphinx '.[torchrl,sb3]'" >&2; \
	    exit 1; }
	$(AM_V_GEN)rm -rf reference/python && \
	    $(SPHINX_BUILD) -q -W $(top_srcdir)/docs/python-reference reference/python
	@echo "The Python reference starts at $(abs_builddir)/reference/python/index.html"

clean-local:
	rm -rf reference
