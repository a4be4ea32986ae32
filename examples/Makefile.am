# Linked with the objects rather than the shared library, so that it runs in place with no wrapper.
noinst_PROGRAMS = examples/tdbench examples/cartpole

examples_cartpole_LDADD = lib/libtdict-core.la
examples_cartpole_CPPFLAGS = $(PUBLIC_CPPFLAGS)
examples_cartpole_SOURCES = examples/cartpole.c examples/cartpole_env.h examples/cartpole_net.h

examples_tdbench_LDADD = lib/libtdict-core.la
examples_tdbench_CPPFLAGS = $(PUBLIC_CPPFLAGS)
examples_tdbench_SOURCES = \
	examples/benchmark/cases.c \
	examples/benchmark/crew.c \
	examples/benchmark/data.c \
	examples/benchmark/floor.c \
	examples/benchmark/main.c \
	examples/benchmark/measure.c \
	examples/benchmark/report.c \
	examples/benchmark/tdbench.h \
	examples/benchmark/worker_cases.c
