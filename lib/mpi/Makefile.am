EXTRA_DIST += lib/mpi/tdict-mpi.map

if HAVE_MPI
tdictinclude_HEADERS += include/tdict/mpi.h
pkgconfig_DATA += lib/mpi/tdict-mpi.pc

noinst_LTLIBRARIES += lib/libtdict-mpi-core.la
lib_libtdict_mpi_core_la_CPPFLAGS = $(PUBLIC_CPPFLAGS) -I$(top_srcdir)/lib $(MPI_CFLAGS)
lib_libtdict_mpi_core_la_CFLAGS = $(AM_CFLAGS) $(library_flags)
lib_libtdict_mpi_core_la_LIBADD = $(MPI_LIBS)
lib_libtdict_mpi_core_la_LIBTOOLFLAGS = $(COMPILE_ONCE)
lib_libtdict_mpi_core_la_SOURCES = $(mpi_sources)

lib_LTLIBRARIES += lib/libtdict-mpi.la
lib_libtdict_mpi_la_SOURCES =
lib_libtdict_mpi_la_LIBADD = lib/libtdict-mpi-core.la lib/libtdict.la
lib_libtdict_mpi_la_LDFLAGS = -no-undefined -version-info 0:0:0 \
	-Wl,--version-script=$(top_srcdir)/lib/mpi/tdict-mpi.map
EXTRA_lib_libtdict_mpi_la_DEPENDENCIES = lib/mpi/tdict-mpi.map
endif
