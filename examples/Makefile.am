# Linked with the objects rather than the shared library, so that it runs in place with no wrapper.
noinst_PROGRAMS = examples/tdbench
examples_tdbench_LDADD = lib/libtdict-core.la
examples_tdbench_CPPFLAGS = $(PUBLIC_CPPFLAGS)
examples_tdbench_SOURCES = \
	examples/benchmark/cases.c \
	examples/benchmark/data.c \
	examples/benchmark/floor.c \
	examples/benchmark/main.c \
	examples/benchmark/measure.c \
	examples/benchmark/report.c \
	examples/benchmark/tdbench.h
