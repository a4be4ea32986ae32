# The defaults, which only the tests use. They link the objects directly: some look inside, and one
# wraps the C library's allocators.
AM_CPPFLAGS += -I$(top_srcdir)/lib -I$(top_srcdir)/tests $(CHECK_CFLAGS) $(JSON_C_CFLAGS) \
	$(ZLIB_CFLAGS) $(LZ4_CFLAGS) \
	-DTEST_DATA_DIRECTORY='"$(abs_top_srcdir)/tests/data"' \
	-DFAKE_CUDA_PATH='"$(abs_top_builddir)/tests/libfakecuda.so"' \
	-DCARTPOLE_PATH='"$(abs_top_builddir)/examples/cartpole_env.so"'
LDADD = tests/libsupport.la

test_scripts = tests/programs/test_programs.sh tests/mpi/test_mpi.sh tests/programs/test_tool.py \
	tests/programs/test_top.py tests/test_layers.sh tests/test_golden.sh tests/test_compilers.sh
fake_cuda_sources = \
	tests/support/cuda_calls.h \
	tests/support/fake_cuda/contexts.c \
	tests/support/fake_cuda/fake.h \
	tests/support/fake_cuda/kernels.c \
	tests/support/fake_cuda/memory.c \
	tests/support/fake_cuda/streams.c

EXTRA_DIST += $(test_scripts) $(fake_cuda_sources) tests/abi tests/data tests/installed \
	tests/interop tests/fuzz/corpus tests/fuzz/main.c tests/fuzz/run tests/fuzz/tokens \
	tests/mpi/leaks tests/mpi/over-tcp tests/mpi/settings

if HAVE_CHECK
check_LTLIBRARIES = tests/libsupport.la
tests_libsupport_la_SOURCES = \
	tests/support/board.c \
	tests/support/board.h \
	tests/support/contents.c \
	tests/support/contents.h \
	tests/support/dlpack_abi.h \
	tests/support/faults.h \
	tests/support/files.c \
	tests/support/files.h \
	tests/support/gpu.c \
	tests/support/gpu.h \
	tests/support/ipc_handle.c \
	tests/support/ipc_handle.h \
	tests/support/kinds.c \
	tests/support/kinds.h \
	tests/support/pool.c \
	tests/support/pool.h \
	tests/support/queue.c \
	tests/support/queue.h \
	tests/support/replay.c \
	tests/support/replay.h \
	tests/support/stacked_steps.c \
	tests/support/stacked_steps.h \
	tests/support/samples.c \
	tests/support/samples.h \
	tests/support/support.c \
	tests/support/support.h \
	tests/support/system.c \
	tests/support/system.h \
	tests/support/tagged_rows.c \
	tests/support/tagged_rows.h
tests_libsupport_la_LIBADD = lib/libtdict-core.la $(CHECK_LIBS)

# A program is built beside its one source. One that fills a folder is named after that.
test_programs = \
	tests/binding/test_cow_alias \
	tests/binding/test_nogil \
	tests/binding/test_other_writers \
	tests/binding/test_tracking \
	tests/dict/test_copy \
	tests/dict/test_fork \
	tests/dict/test_grow \
	tests/dict/test_index \
	tests/dict/test_inspect \
	tests/dict/test_keys \
	tests/dict/test_limits \
	tests/dict/test_lock \
	tests/dict/test_long_strings \
	tests/dict/test_memory \
	tests/dict/test_missing_keys \
	tests/dict/test_moves \
	tests/dict/test_non_tensor \
	tests/dict/test_readers \
	tests/dict/test_shapes \
	tests/dict/test_stack \
	tests/dict/test_sub_dict \
	tests/dict/test_tensor \
	tests/dict/test_traits \
	tests/dict/test_write \
	tests/faults/test_calls \
	tests/faults/test_gpu_replay \
	tests/faults/test_scenarios \
	tests/fuzz/test_corpus \
	tests/io/test_attributes \
	tests/io/test_formats \
	tests/io/test_memmap_dir \
	tests/io/test_native_file \
	tests/io/test_replacing \
	tests/io/test_saving \
	tests/io/test_snapshot \
	tests/io/test_untrusted \
	tests/ipc/test_board \
	tests/ipc/test_board_sharing \
	tests/ipc/test_env \
	tests/ipc/test_ipc_handle \
	tests/ipc/test_ipc_handle_sources \
	tests/ipc/test_ipc_socket \
	tests/ipc/test_pool \
	tests/ipc/test_pool_attach \
	tests/ipc/test_pool_failures \
	tests/ipc/test_pool_host \
	tests/ipc/test_pool_map \
	tests/ipc/test_pool_resources \
	tests/ipc/test_pool_scheduling \
	tests/ipc/test_queue \
	tests/ipc/test_queue_races \
	tests/ipc/test_queue_sharing \
	tests/ipc/test_races \
	tests/ipc/test_watching \
	tests/kernel/test_engine \
	tests/kernel/test_kernels \
	tests/kernel/test_threads \
	tests/programs/test_cartpole \
	tests/replay/test_checkpoint \
	tests/replay/test_dicts \
	tests/replay/test_feed \
	tests/replay/test_gpu_samplers \
	tests/replay/test_gpu_streams \
	tests/replay/test_loader \
	tests/replay/test_reading \
	tests/replay/test_replay \
	tests/replay/test_samplers \
	tests/replay/test_sharing \
	tests/replay/test_slices \
	tests/replay/test_strings \
	tests/replay/test_torchrl \
	tests/replay/test_windows \
	tests/storage/test_device \
	tests/storage/test_device_ops \
	tests/storage/test_device_random \
	tests/storage/test_pinned \
	tests/storage/test_shm \
	tests/storage/test_streams \
	tests/storage/test_transfer \
	tests/test_kill \
	tests/test_model \
	tests/test_train \
	tests/train/test_stateful

check_PROGRAMS = $(test_programs) tests/abi/test_cplusplus tests/cplusplus/test_wrapper \
	tests/broken_tdbench tests/programs/watched
TESTS = $(test_scripts) tests/abi/test_cplusplus tests/cplusplus/test_wrapper $(test_programs)

# These are loaded at run time, and libtool would not make them under --disable-shared.
check_DATA = tests/libfakecuda.so tests/libfakecuda_old.so
CLEANFILES += $(check_DATA)
$(check_DATA): $(fake_cuda_sources) lib/libtdict.la
	$(AM_V_CCLD)$(MKDIR_P) tests && case $@ in *_old.so) age=-DOLD_DRIVER;; *) age=;; esac && \
	    $(COMPILE) $$age -fPIC -fvisibility=hidden -shared -pthread $(LDFLAGS) -o $@ \
	    -ffp-contract=off $(top_srcdir)/tests/support/fake_cuda/*.c $(LIBS)

tests_test_model_SOURCES = \
	tests/model/copies.c \
	tests/model/generate.c \
	tests/model/generate.h \
	tests/model/index.c \
	tests/model/keys.c \
	tests/model/main.c \
	tests/model/memory.c \
	tests/model/model.c \
	tests/model/model.h \
	tests/model/operations.h \
	tests/model/shape.c \
	tests/model/storage.c \
	tests/model/verify.c \
	tests/model/verify.h \
	tests/model/views.c \
	tests/model/world.c \
	tests/model/world.h \
	tests/model/writes.c

tests_test_train_SOURCES = \
	tests/train/bag.c \
	tests/train/bag_model.c \
	tests/train/bag_refusals.c \
	tests/train/bag_rig.c \
	tests/train/bag_rig.h \
	tests/train/bag_streams.c \
	tests/train/bag_use.c \
	tests/train/cache.c \
	tests/train/cache_model.c \
	tests/train/cache_support.c \
	tests/train/cache_support.h \
	tests/train/cache_tables.c \
	tests/train/main.c \
	tests/train/optimizer.c \
	tests/train/optimizer_checkpoint.c \
	tests/train/optimizer_memory.c \
	tests/train/optimizer_oracles.c \
	tests/train/optimizer_support.c \
	tests/train/optimizer_support.h \
	tests/train/train.h
tests_train_test_stateful_SOURCES = tests/train/stateful/main.c tests/train/stateful/behaviours.c \
	tests/train/stateful/scenarios.c tests/train/stateful/stateful.h
tests_ipc_test_pool_resources_SOURCES = tests/ipc/test_pool_resources.c tests/support/faults.c
tests_ipc_test_pool_resources_LDFLAGS = $(wrapped_calls)
tests_test_kill_SOURCES = \
	tests/kill/actors.c \
	tests/kill/actors.h \
	tests/kill/board_round.c \
	tests/kill/loader_round.c \
	tests/kill/main.c \
	tests/kill/pool_round.c \
	tests/kill/processes.c \
	tests/kill/processes.h \
	tests/kill/queue_round.c \
	tests/kill/replay_round.c \
	tests/kill/windows_round.c \
	tests/kill/rounds.h

# For the programs that have tests/support/faults.c, which makes these calls fail.
wrapped_calls = \
	-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=free,--wrap=mmap \
	-Wl,--wrap=json_tokener_new_ex,--wrap=json_tokener_parse_ex \
	-Wl,--wrap=json_object_new_string_len \
	-Wl,--wrap=json_object_to_json_string_ext,--wrap=fallocate,--wrap=pwrite,--wrap=fsync \
	-Wl,--wrap=msync,--wrap=mkdirat,--wrap=linkat,--wrap=renameat,--wrap=renameat2 \
	-Wl,--wrap=strndup,--wrap=ftruncate,--wrap=flock,--wrap=close,--wrap=unlinkat \
	-Wl,--wrap=open,--wrap=openat,--wrap=syncfs,--wrap=syscall
tests_faults_test_calls_SOURCES = tests/faults/test_calls.c tests/support/faults.c
tests_faults_test_calls_LDFLAGS = $(wrapped_calls)
tests_faults_test_gpu_replay_SOURCES = tests/faults/test_gpu_replay.c tests/support/faults.c
tests_faults_test_gpu_replay_LDFLAGS = $(wrapped_calls)
tests_faults_test_scenarios_SOURCES = tests/faults/test_scenarios.c tests/support/faults.c
tests_faults_test_scenarios_LDFLAGS = $(wrapped_calls)
tests_io_test_replacing_SOURCES = tests/io/test_replacing.c tests/support/faults.c
tests_io_test_replacing_LDFLAGS = $(wrapped_calls)
tests_io_test_saving_SOURCES = tests/io/test_saving.c tests/support/faults.c
tests_io_test_saving_LDFLAGS = $(wrapped_calls)

tests_fuzz_test_corpus_SOURCES = tests/fuzz/test_corpus.c tests/fuzz/fuzz.h tests/fuzz/inputs.c \
	tests/fuzz/targets.c tests/fuzz/trials.c

if HAVE_MPI
check_PROGRAMS += tests/test_mpi
tests_test_mpi_SOURCES = \
	tests/mpi/any_form.c \
	tests/mpi/collectives.c \
	tests/mpi/feeding.c \
	tests/mpi/forms.c \
	tests/mpi/forms.h \
	tests/mpi/handles.c \
	tests/mpi/large.c \
	tests/mpi/main.c \
	tests/mpi/non_tensors.c \
	tests/mpi/process_group.c \
	tests/mpi/ranks.c \
	tests/mpi/ranks.h \
	tests/mpi/reduce.c \
	tests/mpi/refusals.c \
	tests/mpi/traffic.c \
	tests/mpi/transfers.c \
	tests/mpi/wiretap.c \
	tests/mpi/wiretap.h \
	tests/train/optimizer_support.c
tests_test_mpi_CPPFLAGS = $(AM_CPPFLAGS) $(MPI_CFLAGS)
tests_test_mpi_LDFLAGS = -Wl,--wrap=_ck_assert_failed
tests_test_mpi_LDADD = lib/libtdict-mpi-core.la $(LDADD)
endif

tests_programs_watched_LDADD = lib/libtdict-core.la

tests_broken_tdbench_SOURCES = $(examples_tdbench_SOURCES) tests/programs/broken_zero.c
tests_broken_tdbench_LDFLAGS = -Wl,--wrap=tdict_zero_
tests_broken_tdbench_LDADD = lib/libtdict-core.la

# These use the shared library, as an application would.
tests_abi_test_cplusplus_SOURCES = tests/abi/test_cplusplus.cpp
tests_abi_test_cplusplus_CXXFLAGS = -std=c++11 -pedantic $(WARNING_FLAGS)
tests_abi_test_cplusplus_LDADD = lib/libtdict.la
tests_cplusplus_test_wrapper_SOURCES = tests/cplusplus/test_wrapper.cpp
tests_cplusplus_test_wrapper_CXXFLAGS = -std=c++17 -pedantic $(WARNING_FLAGS)
tests_cplusplus_test_wrapper_LDADD = lib/libtdict.la
else
check-local:
	@echo "The tests need check 0.15 or newer; install it and configure again." >&2; exit 1
endif
