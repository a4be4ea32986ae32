#!/usr/bin/env python3
"""The tdict command, as tools/tdict.1 describes it. $TDICT is its path."""

import contextlib
import fcntl
import json
import math
import os
import pty
import re
import shutil
import struct
import subprocess
import tempfile
import unittest
import zipfile
import zlib
from pathlib import Path

TOOL = os.path.abspath(os.environ.get("TDICT", "tools/tdict"))
DATA = Path(__file__).resolve().parents[1] / "data"
CODES = {"BOOL": "?", "U8": "B", "I32": "i", "I64": "q", "U64": "Q", "F16": "e", "F32": "f"}
CODES |= {"F64": "d", "C64": "f", "F8_E5M2": "B"}
SAMPLE = {"obs": ("F32", [3, 2], [0, 0.1, 2, 3, 4, 5]), "step": ("I64", [3], [7, 8, 9])}
ENDINGS = {"memmap": "/", "native": ".tdict"}
ENDINGS |= {name: "." + name for name in ("consolidated", "tdz", "safetensors", "npz", "lz4")}


def write_safetensors(path, leaves, metadata=None):
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for key, (dtype, shape, values) in leaves.items():
        start, data = len(data), data + struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def npy_header(dtype, shape):
    text = repr({"descr": dtype, "fortran_order": False, "shape": shape}).ljust(117) + "\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text.encode()


def run(*args, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([TOOL, *args], encoding="utf-8", timeout=100, **streams)


class ToolTest(unittest.TestCase):
    """Runs in a scratch directory that has "a", which is SAMPLE, and links to the fixtures."""

    maxDiff = None

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(scratch.name)
        for fixture in (DATA / "tensordict").iterdir():
            os.symlink(fixture, fixture.name)
        write_safetensors("a", SAMPLE)

    def output(self, *args):
        done = run(*args)
        self.assertEqual((done.returncode, done.stderr), (0, ""), args)
        return done.stdout

    def check(self, command, *lines, status=0, errors=()):
        done = run(*command.split(" "))
        self.assertEqual(done.stderr, "".join(f"tdict: {line}\n" for line in errors), command)
        self.assertEqual(done.stdout, "".join(f"{line}\n" for line in lines), command)
        self.assertEqual(done.returncode, status, command)

    def refuse(self, command, status, words):
        done = run(*command.split(" "))
        self.assertEqual((done.returncode, done.stdout), (status, ""), command)
        self.assertRegex(done.stderr, rf"\Atdict: [ -~]*{re.escape(words)}[ -~]*\n\Z")

    def need(self, *conversion):
        """Skip, in a build without the library that the conversion takes."""
        errors = run("convert", "a", *conversion).stderr
        if "this build lacks" in errors:
            self.skipTest(errors.strip())


class Listing(ToolTest):
    def test_every_fixture_is_listed_as_expected(self):
        def in_order(case):
            for name in {"nodes", "leaves", "stacked_leaves", "non_tensors"} & set(case):
                case[name].sort(key=lambda item: item["key"])
            return {name: case[name] for name in set(case) - {"note", "reference_drops"}}

        expected = json.loads(Path("expected.json").read_bytes())
        cases = expected["cases"] | expected["files"]
        self.assertEqual(set(cases), set(os.listdir()) - {"a", "expected.json"})
        for name, case in cases.items():
            with self.subTest(name):
                listed = json.loads(self.output("ls", "--json", "--checksum", case["path"]))
                self.assertEqual(in_order(listed), in_order(case))

    def test_json_spells_numbers_that_are_not_finite_as_strings(self):
        value = [math.inf, -math.inf, math.nan, -1.5, True, None, 'a "NaN" \\', {"Infinity": 1}]
        root = {"batch_size": [], "keys": {"best": {"non_tensor": value}}}
        write_safetensors("b", {}, {"tensordict": json.dumps({"version": 1, "root": root})})
        listed = json.loads(self.output("ls", "--json", "b"), parse_constant=self.fail)
        expected = ["Infinity", "-Infinity", "NaN", *value[3:]]
        self.assertEqual(listed["non_tensors"][0]["value"], expected)

    def test_json_is_strict_whatever_the_file_spelled(self):
        spelled = "[1., -0., 1.e2, -.5, 01.5, -00.25e1, 00e1, 1E+2, 9223372036854775807]"
        odd = '\0\x1b\n\x7f\x85\u2028"\\🙂'
        keys = {odd: {"non_tensor": [odd, {odd: "@"}]}}
        root = {"batch_size": [1], "names": [odd[1:]], "keys": keys}
        manifest = json.dumps({"version": 1, "root": root}).replace('"@"', spelled)
        path = os.fsdecode(b'\xff\xed\xa0\x80\n"')
        write_safetensors(path, {}, {"tensordict": manifest, odd: odd})
        listed = json.loads(self.output("ls", "--json", path), parse_constant=self.fail)
        numbers = [1, 0, 100, -0.5, 1.5, -2.5, 0, 100, 2**63 - 1]
        self.assertEqual(listed["path"], "\ufffd" * 4 + '\n"')
        self.assertEqual(listed["nodes"][0]["names"], [odd[1:]])
        self.assertEqual(listed["non_tensors"][0]["key"], [odd])
        self.assertEqual(listed["non_tensors"][0]["value"], [odd, {odd: numbers}])
        self.assertEqual(listed["metadata"], {odd: odd})

    def test_numpy_strings_records_and_times_are_listed_and_converted(self):
        fields = [("id", "|u1"), ("name", "<U2"), ("at", ">M8[s]")]
        rows = b"".join(
            bytes([i]) + name.encode("utf-32-le") + struct.pack(">q", 60 * i)
            for i, name in enumerate(["é\0", "ab"])
        )
        for method in zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA:
            with self.subTest(method):
                with zipfile.ZipFile("b.npz", "w", method) as archive:
                    archive.writestr("rows.npy", npy_header(fields, (2,)) + rows)
                if "this build lacks" in (refusal := run("ls", "b.npz").stderr):
                    self.skipTest(refusal)
                self.check("convert b.npz c.safetensors")
                self.check(
                    "show c.safetensors",
                    "rows/id: uint8 [2]",
                    "  0 1",
                    'rows/name: ["é","ab"]',
                    "rows/at: int64 [2]",
                    "  0 60",
                    'rows/at:unit: "datetime64[s]"',
                )

    def test_the_tree_has_dtypes_shapes_and_sizes(self):
        self.check(
            "ls consolidated_nested/data.consolidated n agents/1",
            "consolidated_nested/data.consolidated: consolidated, dict [2], 2 leaves, 60 B",
            "  n       dict [2, 3]",
            "    c     float64 [2, 3]                         48 B",
            "  agents  lazy stack [2] along dim 0",
            "    1     dict []",
            "      o   float32 [3]                            12 B",
        )
        self.check(
            "ls non_tensor task label",
            "non_tensor: memmap, dict [3], 0 leaves, 0 B",
            '  task   non-tensor "pick \\"up\\" café"',
            "  label  non-tensor, a value for each of [3]",
        )

    def test_checksums_are_given_only_on_request(self):
        crc = zlib.crc32(struct.pack("<3q", 7, 8, 9))
        head = "a: safetensors, dict [], 1 leaf, 24 B"
        line = "  step  int64 [3]                              24 B"
        self.check("ls a step", head, line)
        self.check("ls a --checksum -k step", head, f"{line}  crc32 {crc:08x}")
        leaves = json.loads(self.output("ls", "--json", "a", "step"))["leaves"]
        self.assertEqual(leaves, [{"key": ["step"], "dtype": "int64", "shape": [3]}])

    def test_batch_dims_are_taken_from_the_leaves(self):
        for command, batch in {"a --batch-dims 1": [3], "batch_2d --batch-dims 0": []}.items():
            listed = json.loads(self.output("ls", "--json", *command.split()))
            self.assertEqual(listed["batch_size"], batch)
        self.refuse("ls a --batch-dims 2", 1, "'step'")
        self.refuse("ls a --batch-dims 3", 1, "the first leaf has fewer than 3 dims")

    def test_a_key_without_a_members_number_means_every_member(self):
        for key, members in {"n/b": "012", "1/n/b": "1"}.items():
            leaves = json.loads(self.output("ls", "--json", "lazy_stack", key))["leaves"]
            self.assertEqual([leaf["key"] for leaf in leaves], [[i, "n", "b"] for i in members])

    def test_tensordicts_metadata_entries_are_values(self):
        os.makedirs("b/note")
        outer = {"note": {"type": "MetaData"}, "shape": [2]}
        outer["_type"] = "<class 'tensordict._td.TensorDict'>"
        inner = {"_type": "<class 'tensordict.tensorclass.MetaData'>", "data": "hello"}
        Path("b/meta.json").write_text(json.dumps(outer))
        Path("b/note/meta.json").write_text(json.dumps(inner))
        self.check("show b", 'note: "hello"')

    def test_pickles_are_refused_or_else_named_once(self):
        with zipfile.ZipFile("p", "w") as archive:
            archive.writestr("n.npy", npy_header("|u1", (2,)) + b"\5\6")
            archive.writestr("o.npy", npy_header("|O", (2,)) + b"\x80\4N.")
        note = ["p: leaving out the pickle 'o'"]
        self.refuse("show p", 1, "pickle")
        self.check("show p --skip-pickles", "n: uint8 [2]", "  5 6", errors=note)
        self.check("show p --skip-pickles -r 1", "n: uint8 [1]", "  6", errors=note)


class Values(ToolTest):
    def test_a_line_is_shown_for_each_run_of_the_last_dim(self):
        obs = ["obs: float32 [3, 2]", "  [0] 0 0.1", "  [1] 2 3", "  [2] 4 5"]
        self.check("show a", *obs, "step: int64 [3]", "  7 8 9")
        self.check("show non_tensor label", 'label: ["cat","","犬"]')

    def test_every_kind_of_number_is_shown_exactly(self):
        for dtype, name, values, shown in [
            ("BOOL", "bool", [1, 0], "true false"),
            ("I32", "int32", [-(2**31), 2**31 - 1], "-2147483648 2147483647"),
            ("I64", "int64", [-(2**63), 2**53 + 1], "-9223372036854775808 9007199254740993"),
            ("U64", "uint64", [0, 2**64 - 1], "0 18446744073709551615"),
            ("F16", "float16", [-0.0, 65504], "-0 65504"),
            ("F32", "float32", [math.nan, -math.inf], "nan -inf"),
            ("F64", "float64", [0.1 + 0.2, 1e-300], "0.30000000000000004 1e-300"),
            ("C64", "complex64", [1, -2, 0.5, 3], "1-2j 0.5+3j"),
            ("F8_E5M2", "float8_e5m2", [1, 255], "0x01 0xff"),
        ]:
            write_safetensors("b", {"x": (dtype, [2], values)})
            self.check("show b", f"x: {name} [2]", f"  {shown}")

    def test_rows_follow_pythons_rules(self):
        self.output("convert", "a", "--batch-dims", "1", "batched.tdict")
        steps = ["7", "8", "9"]
        cases = {"1": ["8"], "-1": ["9"], "-3": ["7"]}
        for start, stop in ((a, b) for a in (None, -5, -2, 1, 4) for b in (None, -1, 0, 2, 9)):
            cases[f"{start}:{stop}".replace("None", "")] = steps[start:stop]
        for path in "a", "batched.tdict":
            for rows, kept in cases.items():
                lines = [f"step: int64 [{len(kept)}]"] + ["  " + " ".join(kept)] * bool(kept)
                self.check(f"show {path} step --rows {rows}", *lines)
            for row in 3, -4:
                self.refuse(f"show {path} -r {row}", 1, f"there is no row {row}")

    def test_the_limit_is_a_thousand_values_unless_given(self):
        write_safetensors("b", {"x": ("I32", [70000], range(70000))})
        for option, count in {"": 1000, " --limit 2": 2, " --limit 0": 70000}.items():
            more = f"  ... and {70000 - count} more; --rows picks others, and --limit 0 shows all"
            lines = ["x: int32 [70000]", "  " + " ".join(map(str, range(count)))]
            self.check(f"show b{option}", *lines, *[more] * (count < 70000))

    def test_stats_are_of_the_finite_values(self):
        leaves = {
            "mixed": ("F32", [6], [0, 2, 4, math.nan, math.inf, -math.inf]),
            "far": ("F64", [70000], [1e12 + (i >= 35000) for i in range(70000)]),
            "wave": ("C64", [2], [3, 4, 0, 0]),
            "none": ("U8", [0], []),
            "tiny": ("F8_E5M2", [1], [1]),
        }
        write_safetensors("b", leaves)
        self.check(
            "stats b mixed",
            "dtype            count          min          max         mean          std"
            "      zeros    nan    inf  key",
            "float32              6            0            4            2      1.63299"
            "          1      1      2  mixed",
        )
        self.assertEqual(
            [" ".join(line.split()) for line in self.output("stats", "b").splitlines()[2:]],
            [
                "float64 70000 1e+12 1e+12 1e+12 0.5 0 0 0 far",
                "complex64 2 0 5 2.5 2.5 1 0 0 wave",
                "uint8 0 - - - - 0 0 0 none",
                "float8_e5m2 1 - - - - - - - tiny",
            ],
        )


class Comparing(ToolTest):
    def test_key_order_and_nans_do_not_count(self):
        write_safetensors("b", SAMPLE | {"x": ("F32", [2], [math.nan, 0.0])})
        write_safetensors("c", {"x": ("F32", [2], [-math.nan, -0.0])} | SAMPLE)
        self.check("diff b c")

    def test_each_difference_gets_a_line(self):
        for change, line in [
            ({"new": ("U8", [], [1])}, "new: only in the second"),
            ({"step": ("I32", [3], [7, 8, 9])}, "step: int64 [3] against int32 [3]"),
            ({"step": ("I64", [3, 1], [7, 8, 9])}, "step: int64 [3] against int64 [3, 1]"),
            (
                {"obs": ("F32", [3, 2], [0, 0.1, 2, 3.5, 6, 5])},
                "obs: 2 of 6 values differ, the first at [1, 1], by up to 2",
            ),
        ]:
            write_safetensors("b", SAMPLE | change)
            self.check("diff a b", line, status=1)
            self.check("diff -q a b", status=1)
        self.check("diff a b --key step")
        self.check("diff a b --rows 0")

    def test_dim_names_and_non_tensors_count(self):
        shutil.copytree("non_tensor", "b", copy_function=shutil.copyfile)
        for path, change in ("b", {"_names": ["time"]}), ("b/task", {"data": "drop"}):
            meta = Path(path, "meta.json")
            meta.write_text(json.dumps(json.loads(meta.read_bytes()) | change))
        lines = ["(root): the dim names or stack dims differ", "task: the values differ"]
        self.check("diff non_tensor b", *lines, status=1)

    def test_tolerances_scale_with_the_second(self):
        for dtype, first, second, options, status in [
            ("F32", 8, 10, "--atol 2", 0),
            ("F32", 8, 10, "--atol 1.9", 1),
            ("F32", 8, 10, "--rtol 0.2", 0),
            ("F32", 10, 8, "--rtol 0.2", 1),
            ("F32", 10, 8, "--rtol 0.2 --atol 0.5", 0),
            ("F32", 1, math.inf, "--rtol 1", 1),
            ("F32", 1, math.nan, "--atol 9", 1),
            ("I64", 2**62, 2**62 + 1, "--atol 0", 1),
            ("I64", -(2**62), -(2**62) - 9, "--atol 8", 1),
            ("U64", 2**63 + 1024, 2**63 + 1025, "--atol 1", 0),
        ]:
            write_safetensors("b", {"x": (dtype, [], [first])})
            write_safetensors("c", {"x": (dtype, [], [second])})
            with self.subTest(first=first, second=second):
                self.check(f"diff -q b c {options}", status=status)

    def test_verify_goes_on_after_a_damaged_file(self):
        self.output("convert", "a", "b.npz")
        plain = "a: OK (safetensors, 48 B; this format has no checksum of its values)"
        self.check("verify a b.npz", plain, "b.npz: OK (npz, 48 B; its checksums are right)")
        self.check("verify -q a b.npz")
        archive = Path("b.npz")
        archive.write_bytes(archive.read_bytes().replace(struct.pack("<2q", 7, 8), bytes(16)))
        self.refuse("verify b.npz", 1, "checksum")
        self.refuse("convert b.npz c.tdict", 1, "checksum")
        done = run("verify", "b.npz", "a")
        self.assertEqual((done.returncode, done.stdout), (1, plain + "\n"))


class Converting(ToolTest):
    def test_the_ending_or_the_option_selects_the_format(self):
        for name, ending in ENDINGS.items():
            with self.subTest(name):
                self.need("probe" + ending)
                for path, *options in ["b" + ending], [name + ".npy", "--format", name]:
                    self.assertEqual(self.output("convert", "lazy_hetero", path, *options), "")
                    self.assertEqual(json.loads(self.output("ls", "--json", path))["format"], name)
                    self.check(f"diff lazy_hetero {path}")

    def test_keys_and_rows_are_picked(self):
        self.check("convert a b.npy -k step -r 1:")
        self.check("show b.npy", "step: int64 [2]", "  8 9")

    def test_what_a_format_cannot_hold_is_an_error(self):
        self.refuse("convert a b.npy", 1, "a .npy file holds one leaf, not 2")
        self.refuse("convert all_dtypes b.npz", 1, "bfloat16")
        self.assertEqual(list(Path().glob("*b.np*")), [])

    def test_metadata_is_dropped_only_on_request(self):
        write_safetensors("b", SAMPLE, {"by": "me"})
        self.check("convert b c.safetensors")
        self.assertEqual(self.output("ls", "c.safetensors").split("\n")[3], 'metadata: {"by":"me"}')
        self.check("convert b c.npz")
        self.assertIn('metadata: {"by":"me"}', self.output("ls", "c.npz"))
        self.check("convert --drop-metadata b c.npz")
        self.assertNotIn("metadata", self.output("ls", "c.npz"))
        self.check("diff b c.npz")

    def test_no_clobber_keeps_what_is_there(self):
        for path in "b.tdict", "b/":
            self.check(f"convert -n a {path}")
            self.refuse(f"convert --no-clobber flat {path}", 1, "exists")
            self.check(f"diff a {path}")
            self.check(f"convert flat {path.rstrip('/')}")
            self.check(f"diff flat {path}")

    def test_a_directory_keeps_what_its_meta_json_does_not_list(self):
        self.check("convert a b/")
        self.check("convert flat b/best/")
        self.check("convert a b/")
        self.check("diff flat b/best")
        Path("b/best/tokens.memmap").write_text("mine")
        self.check("convert a b/best/")
        self.assertEqual(Path("b/best/tokens.memmap").read_text(), "mine")
        os.mkdir("c")
        Path("c/meta.json").write_text('{"_type": "experiment"}')
        self.refuse("convert a c/", 1, "holds 'meta.json'")

    def test_every_saved_directory_can_be_replaced(self):
        keys = "", ".", "a\0b", "a/b", "%", "%41", "a b", "x.shape", "x.memmap"
        write_safetensors("b", dict.fromkeys(keys, SAMPLE["step"]))
        self.check("convert b c/")
        self.check("convert a c/")
        for meta in Path().glob("*/meta.json"):
            with self.subTest(meta.parent.name):
                shutil.copytree(meta.parent, f"copies/{meta.parent}")
                self.check(f"convert a copies/{meta.parent}/")

    def test_a_key_is_not_taken_from_another_shard_than_the_index_says(self):
        write_safetensors("b", {"step": ("I64", [3], [1, 2, 3])})
        Path("index").write_text(json.dumps({"weight_map": {"obs": "a", "step": "b"}}))
        self.refuse("convert index c.tdict", 1, "the key occurs twice")
        os.remove("b")
        self.refuse("convert index c.tdict", 1, "'b': cannot open")

    def test_numpy_cannot_take_one_array_for_another(self):
        for first, second in ("x", "x%2Enpy.npy"), ("y", "x.npy.npy"):
            write_safetensors("b", {first: SAMPLE["obs"], "x.npy": SAMPLE["step"]})
            self.check("convert b c.npz")
            with zipfile.ZipFile("c.npz") as archive:
                self.assertEqual(archive.namelist(), [first + ".npy", second])
            self.check("diff b c.npz")

    def test_deflate_compresses_every_leaf(self):
        self.need("b.npz", "--deflate")
        with zipfile.ZipFile("b.npz") as archive:
            self.assertEqual({it.compress_type for it in archive.filelist}, {zipfile.ZIP_DEFLATED})
        self.check("diff a b.npz")

    def test_ragged_writes_a_stack_as_one_dict(self):
        self.check("convert lazy_hetero b/ --ragged -k ragged")
        self.assertEqual(
            set(os.listdir("b")), {"meta.json", "ragged.memmap", "ragged.shape.memmap"}
        )
        self.check("diff lazy_hetero b -k ragged")

    def test_a_terminal_gets_a_progress_bar_unless_quiet(self):
        bar = r"(\r\[[# ]{30}\][^\r]*)*\r\[#{30}\] 100% of 48 B, [\d.]+ \w+/s\x1b\[K\r\n"
        for options, expected in ([], bar), (["--quiet"], ""):
            screen, terminal = pty.openpty()
            done = run("convert", "a", "b.tdict", *options, stderr=terminal)
            os.close(terminal)
            shown = b""
            with open(screen, "rb", 0) as reader, contextlib.suppress(OSError):  # EIO at its end
                while more := reader.read(4096):
                    shown += more
            self.assertEqual((done.returncode, done.stdout), (0, ""))
            self.assertRegex(shown.decode(), rf"\A{expected}\Z")

    def test_memory_stays_well_below_the_size_of_the_data(self):
        size = 192 << 20
        # AddressSanitizer would otherwise hold on to what is freed.
        sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=1"
        environment = os.environ | {"TMPDIR": ".", "ASAN_OPTIONS": sanitizer}
        for name, dtype in ("little", "<f4"), ("big", ">f4"):
            Path(name).write_bytes(npy_header(dtype, (size >> 12, 1024)))
            os.truncate(name, 128 + size)
        for pair in ("little", "b.npz"), ("b.npz", "b/"), ("big", "b.lz4"), ("b.lz4", "b/"):
            with self.subTest(pair):
                self.need("probe.lz4" if "b.lz4" in pair else "probe.npz")
                child = os.posix_spawn(TOOL, [TOOL, "convert", *pair], environment)
                _, status, usage = os.wait4(child, 0)
                self.assertEqual(status, 0)
                self.assertLess(usage.ru_maxrss << 10, size // 2)


class Segments(ToolTest):
    def new_segment(self, role, source="flat"):
        """A native file in /dev/shm with the sticky bit, in use until it is closed."""
        path = Path(f"/dev/shm/tdict-tool-{os.getpid()}-{role}")
        self.output("convert", source, "b.tdict")
        self.addCleanup(path.unlink, missing_ok=True)
        holder = path.open("xb", 0)
        self.addCleanup(holder.close)
        fcntl.flock(holder, fcntl.LOCK_SH)
        holder.write(Path("b.tdict").read_bytes())
        path.chmod(0o1600)
        return path, holder

    def test_a_live_segment_is_read_and_left_alone(self):
        path, _ = self.new_segment("live")
        before = path.read_bytes()
        self.assertEqual(
            self.output("ls", f"shm:{path.name}"),
            self.output("ls", "flat").replace("flat: memmap", f"shm:{path.name}: segment"),
        )
        self.check(f"diff flat shm:{path.name} -k obs -r 2:5")
        self.check(f"convert shm:{path.name} c.npz")
        self.check("diff flat c.npz")
        self.assertEqual(path.read_bytes(), before)

    def test_gc_removes_only_dead_segments(self):
        live, _ = self.new_segment("live\x1b")
        foreign, holder = self.new_segment("foreign")
        foreign.chmod(0o600)
        holder.close()
        dead, holder = self.new_segment("dead")
        holder.close()
        head, *lines = self.output("shm").splitlines()
        self.assertEqual(head.split(), ["size", "state", "kind", "name", "figures"])
        rows = [re.split("  +", line.strip()) for line in lines]
        size = f"{live.stat().st_blocks / 2:.1f} KiB"
        self.assertIn([size, "in use", "dict", f"{live.name[:-1]}\\x1b"], rows)
        self.assertNotIn(foreign.name, "".join(lines))
        if dead.exists():  # Any other program of this user's may sweep it.
            self.assertIn([size, "dead", "dict", dead.name], rows)
        self.assertRegex(self.output("gc"), r"\Aremoved \d+ dead segments?\n\Z")
        self.assertEqual([path.exists() for path in (live, foreign, dead)], [True, True, False])
        self.check("gc --quiet")
        self.refuse(f"ls shm:{dead.name}", 1, dead.name)


class Escaping(ToolTest):
    def test_a_key_is_typed_as_it_is_printed(self):
        for key, spelled in {
            "a/b\\c": r"a\/b\\c",
            "\x1b[2J\n\0\x7f": r"\x1b[2J\x0a\x00\x7f",
            "\x9b\u202eé": r"\xc2\x9b\xe2\x80\xaeé",
        }.items():
            write_safetensors("b", SAMPLE | {key: ("U8", [], [1])})
            self.check(f"show b {spelled}", f"{spelled}: uint8 []", "  1")
            self.check("diff b a", f"{spelled}: only in the first", status=1)
            self.assertIn(f"\n  {spelled}  ", self.output("ls", "b"))
            self.assertIn(f"  {spelled}\n", self.output("stats", "b"))
            listed = json.loads(self.output("ls", "--json", "b", spelled))
            self.assertEqual(listed["leaves"][0]["key"], [key])

    def test_no_control_character_reaches_the_output(self):
        odd = "\x1b\a\r\x7f\x9b\u202e"
        path = odd + os.fsdecode(b"\xff\xed\xa0\x80\xf8\x88\x80\x80\xe0\x90\x80")  # not UTF-8
        root = {"batch_size": [1], "names": [odd], "keys": {odd: {"non_tensor": odd}}}
        manifest = json.dumps({"version": 1, "root": root})
        write_safetensors(path, {}, {odd: odd, "tensordict": manifest})
        for status, *args in [
            *([0, command, path] for command in ("ls", "show", "verify")),
            [0, "ls", "--json", path],
            [1, "convert", path, odd + ".npy"],
            [1, "ls", path + "x"],
            [1, "ls", "shm:" + odd],
            [1, "show", "a", odd],
            [2, "convert", "a", odd],
            [2, odd],
            *([2, "ls", "a", option + odd] for option in ("-", "--", "-r", "-f", "--limit=")),
        ]:
            with self.subTest(args):
                done = run(*args)
                self.assertEqual(done.returncode, status)
                self.assertRegex(done.stdout + done.stderr, r"\A[ -~\n]+\Z")
                self.assertRegex(done.stdout + done.stderr, r"\\(x|u00)1[bB]")


class Buffers(ToolTest):
    """The golden has room for 13 rows. It holds those numbered 0 to 5, but 3 was never finished."""

    def setUp(self):
        super().setUp()
        shutil.copy(DATA / "replay-v2.tdict", "ring")

    def numbers(self, *args):
        return self.output("show", *args, "data/number").split("\n")[1].split()

    def test_only_whole_rows_are_shown(self):
        self.assertEqual(self.numbers("ring"), list("01245"))
        self.assertEqual(self.numbers("ring", "--rows=-4:"), list("245"))
        self.refuse("show ring --rows 3", 1, "there is no row 3")
        self.refuse("show ring --rows 6", 1, "there is no row 6")
        lines = [line.split() for line in self.output("stats", "ring").splitlines()[1:]]
        self.assertEqual(lines[0][1:5] + lines[0][-1:], ["5", "0", "5", "2.4", "data/number"])
        self.assertTrue(all(line[-1].startswith("data/") for line in lines))
        listed = json.loads(self.output("ls", "--json", "ring"))
        self.assertEqual({leaf["shape"][0] for leaf in listed["leaves"]}, {5})

    def test_verify_counts_the_rows_that_are_left_out(self):
        self.assertIn("torn or unfinished: 1)", self.output("verify", "ring"))

    def test_a_conversion_has_only_whole_rows_or_is_a_checkpoint(self):
        self.check("convert ring rows/")
        self.assertEqual(self.numbers("rows"), list("01245"))
        self.need("b.lz4")
        for command in "ring copy.tdict", "ring small.lz4", "small.lz4 back.tdict":
            self.check(f"convert {command}")
        for path in "copy.tdict", "small.lz4", "back.tdict":
            self.assertEqual(self.numbers(path, "--rows=2:5"), list("24"))

    def test_frame_stacks_survive_every_conversion(self):
        self.need("b.lz4")
        shutil.copy(DATA / "replay-v3.tdict", "stacks")
        for command in "stacks a.lz4", "a.lz4 b.tdict", "a.lz4 c.safetensors":
            self.check(f"convert {command}")
        for path in "a.lz4", "b.tdict", "c.safetensors":
            self.check(f"diff -q stacks {path}")
            listed = json.loads(self.output("ls", "--json", path, "data/obs"))
            self.assertEqual(listed["leaves"][0]["shape"], [11, 3, 64])
        self.assertIn("(lz4, 38.7 KiB; rows left out", self.output("verify", "a.lz4"))


class Usage(ToolTest):
    def test_help_and_the_man_page_have_the_same_options(self):
        page = (DATA.parent.parent / "tools/tdict.1").read_text().replace("\\-", "-")
        options = re.compile(r"--[a-z-]+")
        self.assertEqual(set(options.findall(self.output("--help"))), set(options.findall(page)))
        self.assertEqual(self.output("ls", "-h"), self.output("--help"))
        self.assertEqual((run().returncode, run().stderr), (2, self.output("--help")))
        self.assertRegex(self.output("--version"), r"\Atdict \(libtdict\) \d+\.\d+\.\d+\n\Z")

    def test_mistakes_are_explained_in_a_line(self):
        for command, status, words in [
            ("list a", 2, "there is no command 'list'"),
            ("ls", 2, "'ls' takes 1 path"),
            ("diff a a a", 2, "'diff' takes 2 paths"),
            ("gc a", 2, "'gc' takes 0 paths"),
            ("ls a --colour", 2, "'--colour' is not an option"),
            ("diff a a -qz", 2, "'-z' is not an option"),
            ("ls a --json -zq", 2, "'-z' is not an option"),
            ("ls a --json=1", 2, "'--json=1' is not an option"),
            ("ls a --rows", 2, "'--rows' needs a value"),
            ("show a --json", 2, "--json does not go with 'show'"),
            ("show a -r 1:2:3", 2, "--rows takes a row or a range such as 10:20, not '1:2:3'"),
            ("show a --limit 1.5", 2, "--limit takes a whole number"),
            ("ls a --batch-dims 17", 2, "from 0 to 16, not '17'"),
            ("diff a a --atol -1", 2, "--atol takes a number"),
            ("top -n", 2, "'-n' needs a value"),
            ("--json top -n x", 2, "--iterations takes a whole number"),
            ("top -d -1", 2, "--delay takes a number"),
            ("top --no-clobber", 2, "--no-clobber does not go with 'top'"),
            ("ls a -d 1", 2, "--delay does not go with 'ls'"),
            ("convert a b", 2, "the ending of 'b' selects no format"),
            ("convert a b -f csv", 2, "'csv'"),
            ("convert a b.npy --deflate", 2, "--deflate is for npz and tdz"),
            ("convert a b.npz --ragged", 2, "--ragged is for memmap and tdz"),
            ("ls nothing", 1, "nothing: cannot open"),
            ("diff a nothing", 2, "nothing: cannot open"),
            ("stats a reward", 1, "a: no entry has the key 'reward'"),
            ("convert a nowhere/b.npz", 1, "nowhere"),
        ]:
            with self.subTest(command):
                self.refuse(command, status, words)

    def test_output_that_cannot_be_written_is_a_failure(self):
        for args in ["show", "a"], ["--help"]:
            with open("/dev/full", "w") as full:
                done = run(*args, stdout=full)
            self.assertEqual(
                (done.returncode, done.stderr), (1, "tdict: cannot write the output\n")
            )


if __name__ == "__main__":
    unittest.main(verbosity=2)
