# Linked with the objects, so that it runs in place with no wrapper.
bin_PROGRAMS = tools/tdict
dist_man1_MANS = tools/tdict.1
tools_tdict_LDADD = lib/libtdict-core.la
tools_tdict_CPPFLAGS = $(PUBLIC_CPPFLAGS)
tools_tdict_SOURCES = \
	tools/diff.c \
	tools/figures.c \
	tools/files.c \
	tools/ls.c \
	tools/main.c \
	tools/objects.c \
	tools/output.c \
	tools/replay.c \
	tools/screen.c \
	tools/segments.c \
	tools/show.c \
	tools/source.c \
	tools/table.c \
	tools/tool.h \
	tools/top.c \
	tools/values.c
