# The defaults, which only the tests use. They link the objects directly: some look inside, and one
# wraps the C library's allocators.
AM_CPPFLAGS += -I$(top_srcdir)/lib -I$(top_srcdir)/tests $(CHECK_CFLAGS) $(JSON_C_CFLAGS) \
	$(LZ4_CFLAGS) \
	-DTEST_DATA_DIRECTORY='"$(abs_top_srcdir)/tests/data"' \
	-DFAKE_CUDA_PATH='"$(abs_top_builddir)/tests/libfakecuda.so"'
LDADD = tests/libsupport.la

EXTRA_DIST += tests/data tests/test_programs.sh tests/test_tool.py tests/interop \
	tests/fuzz/corpus tests/fuzz/main.c tests/fuzz/run tests/fuzz/tokens $(fake_cuda_sources) \
	tests/test_layers.sh tests/test_mpi.sh tests/mpi/leaks tests/mpi/over-tcp tests/mpi/settings

fake_cuda_sources = tests/fake_cuda/contexts.c tests/fake_cuda/fake.h tests/fake_cuda/kernels.c \
	tests/fake_cuda/memory.c tests/fake_cuda/streams.c

if HAVE_CHECK
check_LTLIBRARIES = tests/libsupport.la
tests_libsupport_la_SOURCES = tests/support.c tests/support.h tests/kinds.c tests/kinds.h \
	tests/file_support.c tests/file_support.h tests/gpu_support.c tests/gpu_support.h \
	tests/contents.c tests/contents.h tests/samples.c tests/samples.h tests/system_support.c \
	tests/system_support.h tests/dlpack_abi.h
tests_libsupport_la_LIBADD = lib/libtdict-core.la $(CHECK_LIBS)

test_programs = \
	tests/test_kernels \
	tests/test_threads \
	tests/test_readers \
	tests/test_tensor \
	tests/test_keys \
	tests/test_index \
	tests/test_write \
	tests/test_shapes \
	tests/test_stack \
	tests/test_sub_dict \
	tests/test_non_tensor \
	tests/test_long_text \
	tests/test_lock \
	tests/test_inspect \
	tests/test_limits \
	tests/test_model \
	tests/test_shm \
	tests/test_parcel \
	tests/test_parcel_sources \
	tests/test_shield \
	tests/test_native_file \
	tests/test_memmap_dir \
	tests/test_formats \
	tests/test_notes \
	tests/test_snapshot \
	tests/test_saving \
	tests/test_replacing \
	tests/test_untrusted \
	tests/test_corpus \
	tests/test_torchrl \
	tests/test_faults \
	tests/test_fault_stories \
	tests/test_memory \
	tests/test_fork \
	tests/test_grow \
	tests/test_moves \
	tests/test_pinned \
	tests/test_device \
	tests/test_device_ops \
	tests/test_device_random \
	tests/test_transfer \
	tests/test_stateful \
	tests/test_train \
	tests/test_pool \
	tests/test_pool_map \
	tests/test_pool_failures \
	tests/test_pool_attach \
	tests/test_pool_host \
	tests/test_pool_resources \
	tests/test_board \
	tests/test_board_sharing \
	tests/test_replay \
	tests/test_replay_dicts \
	tests/test_replay_reading \
	tests/test_replay_text \
	tests/test_replay_sharing \
	tests/test_samplers \
	tests/test_slices \
	tests/test_replay_checkpoint \
	tests/test_loader \
	tests/test_cartpole \
	tests/test_races \
	tests/test_kill

check_PROGRAMS = $(test_programs) tests/test_cplusplus tests/broken_tdbench
TESTS = tests/test_programs.sh tests/test_mpi.sh tests/test_tool.py tests/test_cplusplus \
	tests/test_layers.sh tests/test_golden.sh $(test_programs)

# These are loaded at run time, and libtool would not make them under --disable-shared.
check_DATA = tests/libfakecuda.so tests/libfakecuda_old.so
CLEANFILES += $(check_DATA)
$(check_DATA): $(fake_cuda_sources) lib/kernel/gpu_step.h lib/kernel/bag_step.h \
		lib/kernel/bag_job.h lib/storage/cuda_driver.h
	$(AM_V_CCLD)$(MKDIR_P) tests && case $@ in *_old.so) age=-DOLD_DRIVER;; *) age=;; esac && \
	    $(COMPILE) $$age -fPIC -fvisibility=hidden -shared -pthread $(LDFLAGS) -o $@ \
	    -ffp-contract=off $(top_srcdir)/tests/fake_cuda/*.c $(LIBS)

tests_test_model_SOURCES = \
	tests/test_model.c \
	tests/model/copies.c \
	tests/model/generate.c \
	tests/model/generate.h \
	tests/model/index.c \
	tests/model/keys.c \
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

check_LTLIBRARIES += tests/libpool.la tests/libboard.la tests/libreplay.la tests/libparcel.la
tests_libpool_la_SOURCES = tests/pool_support.c tests/pool_support.h
tests_libboard_la_SOURCES = tests/board_support.c tests/board_support.h tests/kill/proof.c \
	tests/kill/proof.h
tests_libreplay_la_SOURCES = tests/replay_support.c tests/replay_support.h
tests_libparcel_la_SOURCES = tests/parcel_support.c tests/parcel_support.h
tests_test_parcel_LDADD = tests/libparcel.la tests/libboard.la $(LDADD)
tests_test_parcel_sources_LDADD = tests/libparcel.la tests/libboard.la $(LDADD)
tests_test_long_text_LDADD = tests/libparcel.la tests/libboard.la $(LDADD)
tests_test_shield_LDADD = tests/libparcel.la tests/libboard.la $(LDADD)
tests_test_pool_LDADD = tests/libpool.la $(LDADD)
tests_test_pool_map_LDADD = tests/libpool.la $(LDADD)
tests_test_pool_failures_LDADD = tests/libpool.la $(LDADD)
tests_test_pool_attach_LDADD = tests/libpool.la $(LDADD)
tests_test_pool_host_LDADD = tests/libpool.la $(LDADD)
tests_test_pool_resources_LDADD = tests/libpool.la $(LDADD)
tests_test_races_LDADD = tests/libboard.la $(LDADD)
tests_test_kill_LDADD = tests/libboard.la $(LDADD)
tests_test_board_LDADD = tests/libboard.la $(LDADD)
tests_test_board_sharing_LDADD = tests/libboard.la $(LDADD)
tests_test_replay_LDADD = tests/libreplay.la $(LDADD)
tests_test_replay_dicts_LDADD = tests/libreplay.la $(LDADD)
tests_test_replay_sharing_LDADD = tests/libreplay.la $(LDADD)
tests_test_replay_reading_LDADD = tests/libreplay.la $(LDADD)
tests_test_replay_text_LDADD = tests/libreplay.la $(LDADD)
tests_test_samplers_LDADD = tests/libreplay.la $(LDADD)
tests_test_slices_LDADD = tests/libreplay.la $(LDADD)
tests_test_replay_checkpoint_LDADD = tests/libreplay.la $(LDADD)
tests_test_torchrl_LDADD = tests/libreplay.la $(LDADD)
tests_test_loader_LDADD = tests/libreplay.la $(LDADD)

tests_test_train_SOURCES = \
	tests/test_train.c \
	tests/train/bag.c \
	tests/train/bag_model.c \
	tests/train/bag_refusals.c \
	tests/train/bag_rig.c \
	tests/train/bag_rig.h \
	tests/train/bag_use.c \
	tests/train/cache.c \
	tests/train/cache_model.c \
	tests/train/cache_support.c \
	tests/train/cache_support.h \
	tests/train/cache_tables.c \
	tests/train/optimizer.c \
	tests/train/optimizer_checkpoint.c \
	tests/train/optimizer_memory.c \
	tests/train/optimizer_oracles.c \
	tests/train/optimizer_support.c \
	tests/train/optimizer_support.h \
	tests/train/train.h
tests_test_stateful_SOURCES = tests/test_stateful.c tests/stateful/behaviours.c \
	tests/stateful/scenarios.c tests/stateful/stateful.h
tests_test_pool_resources_SOURCES = tests/test_pool_resources.c tests/faults.c
tests_test_pool_resources_LDFLAGS = $(tests_test_faults_LDFLAGS)
tests_test_kill_SOURCES = \
	tests/test_kill.c \
	tests/kill/board_round.c \
	tests/kill/crew.c \
	tests/kill/crew.h \
	tests/kill/loader_round.c \
	tests/kill/pool_round.c \
	tests/kill/replay_round.c \
	tests/kill/rounds.h \
	tests/kill/stage.c \
	tests/kill/stage.h

tests_test_faults_SOURCES = tests/test_faults.c tests/faults.c tests/faults.h
tests_test_faults_LDFLAGS = \
	-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=free,--wrap=mmap \
	-Wl,--wrap=json_tokener_new_ex,--wrap=json_tokener_parse_ex \
	-Wl,--wrap=json_object_new_string_len \
	-Wl,--wrap=json_object_to_json_string_ext,--wrap=fallocate,--wrap=pwrite,--wrap=fsync \
	-Wl,--wrap=msync,--wrap=mkdirat,--wrap=linkat,--wrap=renameat,--wrap=renameat2 \
	-Wl,--wrap=strndup,--wrap=ftruncate,--wrap=flock,--wrap=close,--wrap=unlinkat \
	-Wl,--wrap=open,--wrap=openat,--wrap=syncfs,--wrap=syscall
tests_test_fault_stories_SOURCES = tests/test_fault_stories.c tests/faults.c
tests_test_fault_stories_LDFLAGS = $(tests_test_faults_LDFLAGS)
tests_test_replacing_SOURCES = tests/test_replacing.c tests/faults.c
tests_test_replacing_LDFLAGS = $(tests_test_faults_LDFLAGS)
tests_test_saving_SOURCES = tests/test_saving.c tests/faults.c
tests_test_saving_LDFLAGS = $(tests_test_faults_LDFLAGS)

tests_test_corpus_SOURCES = tests/test_corpus.c tests/fuzz/fuzz.h tests/fuzz/inputs.c \
	tests/fuzz/targets.c tests/fuzz/trials.c

if HAVE_MPI
check_PROGRAMS += tests/test_mpi
tests_test_mpi_SOURCES = \
	tests/test_mpi.c \
	tests/mpi/any_form.c \
	tests/mpi/collectives.c \
	tests/mpi/feeding.c \
	tests/mpi/forms.c \
	tests/mpi/forms.h \
	tests/mpi/handles.c \
	tests/mpi/large.c \
	tests/mpi/non_tensors.c \
	tests/mpi/ranks.c \
	tests/mpi/ranks.h \
	tests/mpi/reduce.c \
	tests/mpi/refusals.c \
	tests/mpi/team.c \
	tests/mpi/traffic.c \
	tests/mpi/transfers.c \
	tests/mpi/wiretap.c \
	tests/mpi/wiretap.h \
	tests/train/optimizer_support.c
tests_test_mpi_CPPFLAGS = $(AM_CPPFLAGS) $(MPI_CFLAGS)
tests_test_mpi_LDFLAGS = -Wl,--wrap=_ck_assert_failed
tests_test_mpi_LDADD = lib/libtdict-mpi-core.la $(LDADD)
endif

tests_broken_tdbench_SOURCES = $(examples_tdbench_SOURCES) tests/broken_zero.c
tests_broken_tdbench_LDFLAGS = -Wl,--wrap=tdict_zero_
tests_broken_tdbench_LDADD = lib/libtdict-core.la

# This one uses the shared library, as an application would.
tests_test_cplusplus_SOURCES = tests/test_cplusplus.cpp
tests_test_cplusplus_CXXFLAGS = -std=c++11 -pedantic $(WARNING_FLAGS)
tests_test_cplusplus_LDADD = lib/libtdict.la
else
check-local:
	@echo "The tests need check 0.15 or newer; install it and configure again." >&2; exit 1
endif
