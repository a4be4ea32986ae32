# Linked with the objects rather than the shared library, so that they run in place with no wrapper.
bin_PROGRAMS += examples/tdbench
noinst_PROGRAMS = examples/cartpole examples/upload examples/recommender
EXTRA_DIST += examples/apex.py

examples_recommender_LDADD = lib/libtdict-core.la
examples_recommender_CPPFLAGS = $(PUBLIC_CPPFLAGS)

examples_upload_LDADD = lib/libtdict-core.la
examples_upload_CPPFLAGS = $(PUBLIC_CPPFLAGS)

examples_cartpole_LDADD = lib/libtdict-core.la
examples_cartpole_CPPFLAGS = $(PUBLIC_CPPFLAGS)
examples_cartpole_SOURCES = examples/cartpole.c examples/cartpole_agent.h examples/cartpole_env.h \
	examples/cartpole_net.h

# Libtool would put it in a hidden folder, and not make it at all under --disable-shared.
noinst_DATA = examples/cartpole_env.so
EXTRA_DIST += examples/cartpole_env.c
CLEANFILES += examples/cartpole_env.so
examples/cartpole_env.so: examples/cartpole_env.c examples/cartpole_env.h include/tdict/env.h
	$(AM_V_CCLD)$(MKDIR_P) examples && \
	    $(COMPILE) -fPIC -shared $(LDFLAGS) -o $@ $(top_srcdir)/examples/cartpole_env.c

examples_tdbench_LDADD = lib/libtdict-core.la
examples_tdbench_CPPFLAGS = $(PUBLIC_CPPFLAGS)
examples_tdbench_SOURCES = \
	examples/benchmark/bag_cases.c \
	examples/benchmark/cases.c \
	examples/benchmark/data.c \
	examples/benchmark/figures.h \
	examples/benchmark/floor.c \
	examples/benchmark/frame_cases.c \
	examples/benchmark/learner.c \
	examples/benchmark/main.c \
	examples/benchmark/measure.c \
	examples/benchmark/optimizer_cases.c \
	examples/benchmark/queue_cases.c \
	examples/benchmark/report.c \
	examples/benchmark/tdbench.h \
	examples/benchmark/worker_cases.c \
	examples/benchmark/workers.c

if HAVE_MPI
noinst_PROGRAMS += examples/cartpole_mpi examples/mpibench

examples_cartpole_mpi_LDADD = lib/libtdict-mpi-core.la lib/libtdict-core.la
examples_cartpole_mpi_CPPFLAGS = $(PUBLIC_CPPFLAGS) $(MPI_CFLAGS)

examples_mpibench_LDADD = lib/libtdict-mpi-core.la lib/libtdict-core.la
examples_mpibench_CPPFLAGS = $(PUBLIC_CPPFLAGS) $(MPI_CFLAGS)
examples_mpibench_SOURCES = \
	examples/benchmark/figures.h \
	examples/mpi_benchmark/cases.c \
	examples/mpi_benchmark/data.c \
	examples/mpi_benchmark/main.c \
	examples/mpi_benchmark/mpibench.h
endif
