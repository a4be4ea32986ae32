tdictincludedir = $(includedir)/tdict
tdictinclude_HEADERS = \
	include/tdict/backing.h \
	include/tdict/bag.h \
	include/tdict/binding.h \
	include/tdict/board.h \
	include/tdict/cache.h \
	include/tdict/copy.h \
	include/tdict/dict.h \
	include/tdict/engine.h \
	include/tdict/env.h \
	include/tdict/env_pool.h \
	include/tdict/feed.h \
	include/tdict/file.h \
	include/tdict/grow.h \
	include/tdict/index.h \
	include/tdict/inspect.h \
	include/tdict/ipc.h \
	include/tdict/loader.h \
	include/tdict/memory.h \
	include/tdict/non_tensor.h \
	include/tdict/optimizer.h \
	include/tdict/pool.h \
	include/tdict/queue.h \
	include/tdict/replay.h \
	include/tdict/runtime.h \
	include/tdict/stateful.h \
	include/tdict/status.h \
	include/tdict/tdict.h \
	include/tdict/tdict.hpp \
	include/tdict/tensor.h \
	include/tdict/transfer.h \
	include/tdict/types.h \
	include/tdict/view.h \
	include/tdict/wait.h \
	include/tdict/window.h \
	include/tdict/write.h

# The objects, for the installed library and for programs that run in the build tree.
noinst_LTLIBRARIES = lib/libtdict-core.la
lib_libtdict_core_la_CPPFLAGS = $(PUBLIC_CPPFLAGS) -I$(top_srcdir)/lib $(JSON_C_CFLAGS) \
	$(ZLIB_CFLAGS) $(LZ4_CFLAGS) $(LZMA_CFLAGS)
lib_libtdict_core_la_CFLAGS = $(AM_CFLAGS) $(library_flags)
lib_libtdict_core_la_LIBADD = $(JSON_C_LIBS) $(ZLIB_LIBS) $(LZ4_LIBS) $(LZMA_LIBS) $(BZIP2_LIBS)
lib_libtdict_core_la_SHORTNAME = core
lib_libtdict_core_la_LIBTOOLFLAGS = $(COMPILE_ONCE)
lib_libtdict_core_la_SOURCES = $(library_sources)

# nodelete: helper threads run the library's code for as long as the process lives.
lib_LTLIBRARIES = lib/libtdict.la
lib_libtdict_la_SOURCES =
lib_libtdict_la_LIBADD = lib/libtdict-core.la
lib_libtdict_la_LDFLAGS = -no-undefined -version-info 1:0:1 -Wl,-z,nodelete \
	-Wl,-Bsymbolic-functions -Wl,--version-script=$(top_srcdir)/lib/tdict.map
EXTRA_lib_libtdict_la_DEPENDENCIES = lib/tdict.map
EXTRA_DIST += lib/tdict.map lib/kernel/gpu/copy.cu lib/kernel/gpu/entries.cuh \
	lib/kernel/gpu/make-ptx lib/kernel/replay/replay.cu lib/kernel/train/bag.cu

pkgconfig_DATA = lib/tdict.pc
