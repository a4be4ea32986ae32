tdictincludedir = $(includedir)/tdict
tdictinclude_HEADERS = \
	include/tdict/backing.h \
	include/tdict/board.h \
	include/tdict/copy.h \
	include/tdict/dict.h \
	include/tdict/file.h \
	include/tdict/index.h \
	include/tdict/inspect.h \
	include/tdict/loader.h \
	include/tdict/non_tensor.h \
	include/tdict/pool.h \
	include/tdict/replay.h \
	include/tdict/runtime.h \
	include/tdict/status.h \
	include/tdict/tdict.h \
	include/tdict/tensor.h \
	include/tdict/types.h \
	include/tdict/view.h \
	include/tdict/wait.h \
	include/tdict/write.h

# The objects, for the installed library and for programs that run in the build tree.
noinst_LTLIBRARIES = lib/libtdict-core.la
lib_libtdict_core_la_CPPFLAGS = $(PUBLIC_CPPFLAGS) -I$(top_srcdir)/lib $(JSON_C_CFLAGS)
lib_libtdict_core_la_CFLAGS = $(AM_CFLAGS) -fvisibility=hidden -fno-semantic-interposition
lib_libtdict_core_la_LIBADD = $(JSON_C_LIBS)
lib_libtdict_core_la_SHORTNAME = core
lib_libtdict_core_la_SOURCES = \
	lib/base/buffer.c \
	lib/base/buffer.h \
	lib/base/compiler.h \
	lib/base/crc32.c \
	lib/base/crc32.h \
	lib/base/dtype.c \
	lib/base/dtype.h \
	lib/base/error.c \
	lib/base/error.h \
	lib/base/opts.c \
	lib/base/opts.h \
	lib/base/quota.c \
	lib/base/quota.h \
	lib/base/random.c \
	lib/base/random.h \
	lib/base/shape.c \
	lib/base/shape.h \
	lib/base/threads.c \
	lib/base/threads.h \
	lib/base/utf8.c \
	lib/base/utf8.h \
	lib/storage/draft.c \
	lib/storage/draft.h \
	lib/storage/file.c \
	lib/storage/folder.c \
	lib/storage/folder.h \
	lib/storage/heap.c \
	lib/storage/huge_pages.c \
	lib/storage/huge_pages.h \
	lib/storage/mapping.c \
	lib/storage/mapping.h \
	lib/storage/paging.c \
	lib/storage/paging.h \
	lib/storage/shm.c \
	lib/storage/socket.c \
	lib/storage/storage.c \
	lib/storage/storage.h \
	lib/kernel/avx2.c \
	lib/kernel/avx512.c \
	lib/kernel/cast.c \
	lib/kernel/cast.h \
	lib/kernel/compare.c \
	lib/kernel/compare.h \
	lib/kernel/engine.c \
	lib/kernel/half.h \
	lib/kernel/isa.c \
	lib/kernel/isa.h \
	lib/kernel/job.c \
	lib/kernel/job.h \
	lib/kernel/lines.c \
	lib/kernel/neon.c \
	lib/kernel/overlap.c \
	lib/kernel/overlap.h \
	lib/kernel/portable.c \
	lib/kernel/queue.c \
	lib/kernel/queue.h \
	lib/kernel/run.c \
	lib/kernel/run.h \
	lib/dict/arena.c \
	lib/dict/arena.h \
	lib/dict/backing.c \
	lib/dict/backing.h \
	lib/dict/batch.c \
	lib/dict/batch.h \
	lib/dict/bind.c \
	lib/dict/bind.h \
	lib/dict/copy.c \
	lib/dict/decode.c \
	lib/dict/derive.c \
	lib/dict/derive.h \
	lib/dict/describe.c \
	lib/dict/dlpack.c \
	lib/dict/edit.c \
	lib/dict/edit.h \
	lib/dict/encode.c \
	lib/dict/equal.c \
	lib/dict/extents.c \
	lib/dict/extents.h \
	lib/dict/field.c \
	lib/dict/field.h \
	lib/dict/fill.c \
	lib/dict/flatten.c \
	lib/dict/format.h \
	lib/dict/gather_members.c \
	lib/dict/handle.c \
	lib/dict/handle.h \
	lib/dict/index.c \
	lib/dict/index.h \
	lib/dict/kept_plan.c \
	lib/dict/keys.c \
	lib/dict/leaf.c \
	lib/dict/leaf.h \
	lib/dict/lock.c \
	lib/dict/lock.h \
	lib/dict/lookup.c \
	lib/dict/lookup.h \
	lib/dict/map.c \
	lib/dict/map.h \
	lib/dict/merge.c \
	lib/dict/move.c \
	lib/dict/pair.c \
	lib/dict/plan.c \
	lib/dict/plan.h \
	lib/dict/print.c \
	lib/dict/remove.c \
	lib/dict/reshape.c \
	lib/dict/reshape.h \
	lib/dict/select.c \
	lib/dict/sketch.c \
	lib/dict/sketch.h \
	lib/dict/stack.c \
	lib/dict/table.c \
	lib/dict/table.h \
	lib/dict/tensor.c \
	lib/dict/tensor.h \
	lib/dict/text.c \
	lib/dict/text.h \
	lib/dict/text_writes.c \
	lib/dict/view.c \
	lib/dict/write.c \
	lib/dict/write.h \
	lib/io/file.c \
	lib/io/fs.c \
	lib/io/fs.h \
	lib/io/json.c \
	lib/io/json.h \
	lib/io/memmap_dir.c \
	lib/io/memmap_dir.h \
	lib/io/memmap_dir_read.c \
	lib/io/memmap_dir_write.c \
	lib/io/non_tensor.c \
	lib/io/non_tensor.h \
	lib/ipc/board.c \
	lib/ipc/desk.h \
	lib/ipc/keeper.c \
	lib/ipc/keeper.h \
	lib/ipc/pool.c \
	lib/ipc/pool.h \
	lib/ipc/pool_attach.c \
	lib/ipc/pool_map.c \
	lib/ipc/pool_tasks.c \
	lib/ipc/pool_watch.c \
	lib/ipc/presence.c \
	lib/ipc/presence.h \
	lib/ipc/private_fd.c \
	lib/ipc/private_fd.h \
	lib/ipc/streams.c \
	lib/ipc/streams.h \
	lib/ipc/wait.c \
	lib/ipc/wait.h \
	lib/ipc/worker.c \
	lib/ipc/worker.h \
	lib/replay/checkpoint.c \
	lib/replay/draw.c \
	lib/replay/draw.h \
	lib/replay/episodes.c \
	lib/replay/episodes.h \
	lib/replay/loader.c \
	lib/replay/priorities.c \
	lib/replay/priorities.h \
	lib/replay/ring.c \
	lib/replay/ring.h \
	lib/replay/sample.c \
	lib/replay/write.c

# nodelete: helper threads run the library's code for as long as the process lives.
lib_LTLIBRARIES = lib/libtdict.la
lib_libtdict_la_SOURCES =
lib_libtdict_la_LIBADD = lib/libtdict-core.la
lib_libtdict_la_LDFLAGS = -no-undefined -version-info 0:0:0 -Wl,-z,nodelete \
	-Wl,-Bsymbolic-functions -Wl,--version-script=$(top_srcdir)/lib/tdict.map
EXTRA_lib_libtdict_la_DEPENDENCIES = lib/tdict.map
EXTRA_DIST += lib/tdict.map

pkgconfig_DATA = lib/tdict.pc
