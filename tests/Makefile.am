# The defaults, which only the tests use. They link the objects directly: some look inside, and one
# wraps the C library's allocators.
AM_CPPFLAGS += -I$(top_srcdir)/lib -I$(top_srcdir)/tests $(CHECK_CFLAGS) $(JSON_C_CFLAGS) \
	$(LZ4_CFLAGS) \
	-DTEST_DATA_DIRECTORY='"$(abs_top_srcdir)/tests/data"'
LDADD = tests/libsupport.la

EXTRA_DIST += tests/data tests/test_programs.sh tests/test_tool.py tests/interop \
	tests/fuzz/corpus tests/fuzz/main.c tests/fuzz/run tests/fuzz/tokens

if HAVE_CHECK
check_LTLIBRARIES = tests/libsupport.la
tests_libsupport_la_SOURCES = tests/support.c tests/support.h tests/kinds.c tests/kinds.h \
	tests/file_support.c tests/file_support.h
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
	tests/test_snapshot \
	tests/test_saving \
	tests/test_untrusted \
	tests/test_corpus \
	tests/test_torchrl \
	tests/test_faults \
	tests/test_memory \
	tests/test_fork \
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
	tests/test_replay_sharing \
	tests/test_samplers \
	tests/test_slices \
	tests/test_replay_checkpoint \
	tests/test_loader \
	tests/test_cartpole \
	tests/test_races \
	tests/test_kill

check_PROGRAMS = $(test_programs) tests/test_cplusplus tests/readme_example tests/broken_tdbench
TESTS = tests/test_programs.sh tests/test_tool.py tests/test_cplusplus $(test_programs)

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
tests_test_samplers_LDADD = tests/libreplay.la $(LDADD)
tests_test_slices_LDADD = tests/libreplay.la $(LDADD)
tests_test_replay_checkpoint_LDADD = tests/libreplay.la $(LDADD)
tests_test_torchrl_LDADD = tests/libreplay.la $(LDADD)
tests_test_loader_LDADD = tests/libreplay.la $(LDADD)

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
	-Wl,--wrap=json_tokener_new_ex,--wrap=json_object_new_string_len \
	-Wl,--wrap=json_object_to_json_string_ext,--wrap=fallocate,--wrap=pwrite,--wrap=fsync \
	-Wl,--wrap=msync,--wrap=mkdirat,--wrap=linkat,--wrap=rename,--wrap=renameat2 \
	-Wl,--wrap=strndup,--wrap=ftruncate,--wrap=flock,--wrap=getdents64,--wrap=unlinkat \
	-Wl,--wrap=mkdir,--wrap=open,--wrap=openat,--wrap=syncfs
tests_test_saving_SOURCES = tests/test_saving.c tests/faults.c
tests_test_saving_LDFLAGS = $(tests_test_faults_LDFLAGS)

tests_test_corpus_SOURCES = tests/test_corpus.c tests/fuzz/fuzz.h tests/fuzz/inputs.c \
	tests/fuzz/targets.c tests/fuzz/trials.c

tests_broken_tdbench_SOURCES = $(examples_tdbench_SOURCES) tests/broken_zero.c
tests_broken_tdbench_LDFLAGS = -Wl,--wrap=tdict_zero_
tests_broken_tdbench_LDADD = lib/libtdict-core.la

# These two use the shared library, as an application would.
tests_test_cplusplus_SOURCES = tests/test_cplusplus.cpp
tests_test_cplusplus_CXXFLAGS = -std=c++11 -pedantic $(WARNING_FLAGS)
tests_test_cplusplus_LDADD = lib/libtdict.la
nodist_tests_readme_example_SOURCES = tests/readme_example.c
tests_readme_example_CFLAGS = -std=c11 -pedantic $(WARNING_FLAGS)
tests_readme_example_LDADD = lib/libtdict.la

CLEANFILES += tests/readme_example.c
tests/readme_example.c: README.md
	$(AM_V_GEN)$(MKDIR_P) tests && \
	    awk '/^```/ { if (inside) exit; inside = $$0 == "```c"; next } inside' $< >$@
else
check-local:
	@echo "The tests need check 0.15 or newer; install it and configure again." >&2; exit 1
endif
