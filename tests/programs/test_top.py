#!/usr/bin/env python3
"""What the tdict command says of live objects: top, shm and ls. $TDICT is its path."""

import fcntl
import json
import os
import pty
import random
import re
import shutil
import signal
import struct
import subprocess
import termios
import time
import unittest
from pathlib import Path

from test_tool import DATA, TOOL, ToolTest

WATCHED = Path(TOOL).parents[1] / "tests/programs/watched"
PATIENCE = 60

# After one "w", which is watched.c's command to work.
KINDS = {"replay": "replay_buffer", "queue": "queue", "board": "board", "pool": "pool"}
FIGURES = {
    "replay": "rows=2/10, added=2, sampled=6",
    "queue": "items=2/8, put=3, got=1, redelivered=0, reserved=0, acquired=0, closed=false",
    "board": "version=2",
    "pool": "workers=2, alive=2, busy=0, tasks=2, busy_seconds=0.000, restarts=0",
}


def untimed(text):
    return re.sub(r"busy_seconds=[\d.]+", "busy_seconds=0.000", text)


def spelled(figures):
    text = ", ".join(f"{name}={json.dumps(value)}" for name, value in figures.items())
    return untimed(text).replace(", capacity=", "/")


class Live(ToolTest):
    def setUp(self):
        super().setUp()
        self.prefix = f"tdict-top-{os.getpid()}-"
        self.owner = self.start_owner(self.prefix)

    def start(self, *args, **streams):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | streams
        process = subprocess.Popen(args, **streams)
        self.addCleanup(process.__exit__, None, None, None)
        return process

    def start_owner(self, prefix):
        for word in "dict", "replay", "queue", "board":
            self.addCleanup(Path(f"/dev/shm/{prefix}{word}").unlink, missing_ok=True)
        owner = self.start(WATCHED, prefix, bufsize=0)
        self.addCleanup(owner.send_signal, signal.SIGCONT)
        self.tell(owner, b"sw")
        return owner

    def tell(self, owner, commands):
        for command in commands:
            owner.stdin.write(bytes([command]))
            self.assertEqual(owner.stdout.read(1), bytes([command]))

    def objects(self, line):
        return {it["name"].removeprefix(self.prefix): it for it in json.loads(line)["objects"]}

    def frame(self, *names):
        return self.objects(self.output("top", "--json", "-n1", "-d0", *names))

    def watch(self, delay):
        top = self.start(TOOL, "top", "--json", "-d", delay, self.prefix + "*")
        self.addCleanup(top.kill)
        return top

    def until(self, top, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition(seen := self.objects(top.stdout.readline())):
            self.assertLess(time.monotonic(), deadline, seen)
        return seen


class Figures(Live):
    def test_top_shm_and_ls_agree(self):
        top, shm = self.frame(), self.objects(self.output("shm", "--json"))
        lines = [re.split("  +", line.strip()) for line in self.output("shm").splitlines()]
        rows = {line[3]: line[1:3] + [untimed(it) for it in line[4:]] for line in lines}
        for word, kind in KINDS.items():
            path, said = f"shm:{self.prefix}{word}", kind.replace("_", " ")
            for it in top[word], shm[word], json.loads(self.output("ls", "--json", path)):
                self.assertEqual((it["kind"], spelled(it["figures"])), (kind, FIGURES[word]))
            self.assertEqual(rows[self.prefix + word], ["in use", said, FIGURES[word]])
            heading = untimed(self.output("ls", path).splitlines()[0])
            self.assertRegex(heading, rf"\A{path}: (segment, )?{said}, {FIGURES[word]}\Z")
        self.assertEqual(rows[self.prefix + "dict"], ["in use", "dict"])
        self.assertEqual((top["dict"]["kind"], top["pool"]["pid"]), ("dict", self.owner.pid))

    def test_ls_gives_the_structure_but_no_values_of_a_queue(self):
        for word, holds, format in [
            ("replay", "complete rows", "segment"),
            ("queue", "each item", "queue"),
            ("board", "each version", "board"),
        ]:
            path = f"shm:{self.prefix}{word}"
            self.assertIn(f"\n{holds}: dict [2], 1 leaf, 24 B\n", self.output("ls", path))
            listed = json.loads(self.output("ls", "--json", path))
            self.assertEqual((listed["format"], listed["leaves"][0]["shape"]), (format, [2, 3]))
            self.assertEqual("hello" in str(listed["non_tensors"]), word != "queue")
        for command in "show {}queue", "ls --checksum {}queue", "stats {}pool", "verify {}pool":
            self.refuse(command.format("shm:" + self.prefix), 1, "which has no values to read")
        self.refuse(f"ls shm:{self.prefix}pool x", 1, "which has no keys or rows")

    def test_a_buffer_in_a_file(self):
        shutil.copy(DATA / "replay-v2.tdict", "ring")
        before = Path("ring").read_bytes()
        heading = "ring: native, replay buffer, rows=6/13, added=6, sampled=0\n"
        self.assertIn(heading, self.output("ls", "ring"))
        listed, (seen,) = (
            json.loads(self.output("ls", "--json", "ring")),
            self.frame("ring").values(),
        )
        self.assertEqual((listed["kind"], listed["figures"]), (seen["kind"], seen["figures"]))
        self.assertIn("\ncomplete rows: dict [5], ", self.output("ls", "ring"))
        self.assertEqual(Path("ring").read_bytes(), before)

    def test_plain_frames(self):
        self.tell(self.owner, b"c")
        names = [f"shm:{self.prefix}replay", f"/{self.prefix}queue", self.prefix + "[bp]*", "none"]
        text = self.output("top", "--iterations=2", "--delay=0.01", *names)
        expected = """\
            tdict top at TIME: 4 objects, SIZE
            nothing is called none

            replay buffer|state|bytes|fill|rows|capacity|added|added/s|sampled|sampled/s
            replay|in use|SIZE|20%|2|10|2|0.0|6|0.0

            queue|state|bytes|fill|items|capacity|put|put/s|got|got/s|redelivered|\
reserved|acquired|closed
            queue|in use|SIZE|25%|2|8|3|0.0|1|0.0|0|0|0|yes

            board|state|bytes|version|version/s
            board|in use|SIZE|2|0.0

            pool|state|pid|workers|alive|busy|tasks|tasks/s|busy time|load|restarts
            pool|in use|PID|2|2|0|2|0.0|TIME|0%|0

            worker|state|pid|tasks|tasks/s|busy time|load|restarts
            pool[0]|idle|PID|1|0.0|TIME|0%|0
            pool[1]|idle|PID|1|0.0|TIME|0%|0
        """.replace(" " * 12, "").rstrip(" ")
        for pattern, by in [
            (self.prefix, ""),
            ("  +", "|"),
            (r"\d+:\d\d:\d\d(\.\d)?", "TIME"),
            (r"[\d.]+ KiB", "SIZE"),
            (r"(?m)^(pool\S*\|(in use|idle))\|\d+", r"\1|PID"),
        ]:
            text = re.sub(pattern, by, text)
        self.assertEqual(text, expected + "\n" + expected)

    def test_a_rate_is_the_growth_over_the_time_between_frames(self):
        start = time.monotonic()
        top = self.watch("0.1")
        self.until(top, lambda seen: True)
        top.send_signal(signal.SIGSTOP)
        os.waitpid(top.pid, os.WUNTRACED)
        self.tell(self.owner, b"w")
        top.send_signal(signal.SIGCONT)
        seen = self.until(top, lambda seen: seen["replay"]["figures"]["added"] == 4)
        rates = seen["replay"]["per_second"]
        self.assertAlmostEqual(rates["sampled"] / rates["added"], 3, places=3)
        self.assertLessEqual(rates["added"], 2 / 0.1)
        self.assertGreater(rates["added"], 2 / (time.monotonic() - start))
        after = self.until(top, lambda seen: True)
        self.assertEqual(after["replay"]["per_second"], {"added": 0, "sampled": 0})

    def test_workers_are_seen_while_their_owner_is_stopped(self):
        top = self.watch("0.01")
        self.tell(self.owner, b"b")
        self.owner.send_signal(signal.SIGSTOP)
        self.until(top, lambda seen: seen["pool"]["figures"]["busy"])
        pool = self.until(top, lambda seen: seen["pool"]["state"] == "stopped")["pool"]
        idle, busy = pool["workers"]
        self.assertEqual((idle["state"], idle["per_second"]["busy_seconds"]), ("idle", 0))
        self.assertEqual((busy["state"], busy["figures"]["tasks"]), ("busy", 1))
        self.assertGreater(busy["per_second"]["busy_seconds"], 0)
        os.kill(busy["pid"], signal.SIGKILL)
        pool = self.until(top, lambda seen: seen["pool"]["figures"]["alive"] == 1)["pool"]
        self.assertEqual([pool["workers"][1][key] for key in ("state", "pid")], ["dead", None])
        self.owner.send_signal(signal.SIGCONT)
        self.tell(self.owner, b"r")
        again = self.frame()["pool"]["workers"][1]["figures"]
        self.assertEqual((again["tasks"], again["restarts"]), (1, 1))
        self.assertGreaterEqual(again["busy_seconds"], busy["figures"]["busy_seconds"])


class Survival(Live):
    def test_objects_die_and_are_replaced_while_they_are_watched(self):
        top = self.watch("0.001")
        self.until(top, lambda seen: len(seen) == 5)
        self.owner.kill()
        self.owner.wait()
        self.until(top, lambda seen: {it["state"] for it in seen.values()} <= {"dead"})
        self.assertNotIn("pool", self.frame())
        successor = self.start_owner(self.prefix)
        self.until(top, lambda seen: [it["state"] for it in seen.values()] == ["in use"] * 5)
        successor.stdin.close()
        self.assertEqual(successor.wait(PATIENCE), 0)
        self.until(top, lambda seen: not seen)

    def test_a_new_object_has_no_rate_from_the_last_of_its_name(self):
        shutil.copy(DATA / "replay-v2.tdict", "ring")
        shutil.copy("ring", "next")
        top = self.start(TOOL, "top", "--json", "-d0.01", "ring")
        self.addCleanup(top.kill)
        self.until(top, lambda seen: seen["ring"]["per_second"]["added"] == 0)
        os.rename("next", "ring")
        self.until(top, lambda seen: seen["ring"]["per_second"]["added"] is None)

    def test_nothing_is_held_between_frames(self):
        top = self.watch("1000")
        self.until(top, lambda seen: len(seen) == 5)
        held = [os.readlink(fd) for fd in Path(f"/proc/{top.pid}/fd").iterdir()]
        self.assertNotRegex(f"{held} {Path(f'/proc/{top.pid}/maps').read_text()}", "/dev/shm|memfd")

    def test_damaged_and_shrinking_segments(self):
        self.owner.send_signal(signal.SIGSTOP)
        self.addCleanup(self.owner.kill)
        paths = [Path(f"/dev/shm/{self.prefix}{word}") for word in ("replay", "queue", "board")]
        files = {os.open(path, os.O_RDWR): path.read_bytes()[: 1 << 17] for path in paths}
        for fd in files:
            self.addCleanup(os.close, fd)
            os.ftruncate(fd, 100)
        seen = self.frame()
        for word in "replay", "queue", "board":
            self.assertEqual((seen[word]["kind"], bool(seen[word]["error"])), ("unreadable", True))
            self.assertIn(seen[word]["error"], self.output("top", "-n1", "-d0"))
            self.refuse(f"ls shm:{self.prefix}{word}", 1, seen[word]["error"])
        generator = random.Random(1)
        for _ in range(40):
            for fd, contents in files.items():
                os.pwrite(fd, contents, 0)
                os.pwrite(fd, generator.randbytes(4), generator.randrange(8, 1024))
            self.assertEqual(len(self.frame(self.prefix + "[rqb]*")), 3)
        with open("frames", "w") as frames:
            top = self.start(
                TOOL, "top", "--json", "-d0", "-n2000", self.prefix + "[rqb]*", stdout=frames
            )
        while top.poll() is None:
            for fd, contents in files.items():
                os.ftruncate(fd, generator.choice([0, 100]))
                os.pwrite(fd, contents, 0)
        self.assertEqual(top.returncode, 0)
        self.assertEqual(
            len([json.loads(line) for line in Path("frames").read_text().splitlines()]), 2000
        )

    def test_no_control_character_in_a_name_is_printed(self):
        odd = self.prefix + "\x1b[2J\n\x9b" + os.fsdecode(b"\xff")
        self.start_owner(odd)
        for args in [
            ["top", "-n1", "-d0", self.prefix + "*", odd],
            ["top", "-n1", "-d0", "--json", self.prefix + "*"],
            ["ls", f"shm:{odd}pool"],
            ["ls", "--json", f"shm:{odd}pool"],
        ]:
            self.assertRegex(self.output(*args), r"\A[ -~\n]+\Z")
            self.assertRegex(self.output(*args), r"\\(x|u00)1b\[2J\\(x|u00)0a\S+pool")


def as_foreground_job():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it


class Terminal(Live):
    def start_on_terminal(self, rows, columns):
        self.screen, self.terminal = pty.openpty()
        self.addCleanup(os.close, self.screen)
        self.addCleanup(os.close, self.terminal)
        self.resize(rows, columns)
        top = self.start(
            *(TOOL, "top", "-d1000", self.prefix + "*"),
            **dict.fromkeys(["stdin", "stdout"], self.terminal),
            env=os.environ | {"TERM": "vt100"},
            start_new_session=True,
            preexec_fn=as_foreground_job,
        )
        self.addCleanup(top.kill)
        return top

    def resize(self, rows, columns):
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def echoes(self):
        return bool(termios.tcgetattr(self.terminal)[3] & termios.ECHO)

    def next_screen(self):
        """Its lines, once top is waiting for a key."""
        drawn, deadline = b"", time.monotonic() + PATIENCE
        while not drawn.endswith(b"\x1b[J"):
            drawn += os.read(self.screen, 1)
        while self.echoes():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.001)
        self.assertEqual(drawn[:3], b"\x1b[H")
        return drawn[3:].decode().split("\x1b[K\r\n")[:-1]

    def test_it_fits_the_window_and_quits_on_q(self):
        top = self.start_on_terminal(50, 200)
        whole = self.next_screen()
        self.assertEqual(len(whole), 20)
        self.resize(8, len(whole[2]) - 12)
        small = self.next_screen()
        self.assertEqual((len(small), small[-1]), (7, "(14 more lines)"))
        self.assertEqual(
            small[2].split()[2:],
            ["state", "bytes", "fill", "rows", "capacity", "added/s", "sampled/s"],
        )
        self.assertEqual(small[3].split()[-5:], ["20%", "2", "10", "0.0", "0.0"])
        self.resize(50, 12)
        self.assertEqual(self.next_screen()[1:], [line[:11] for line in whole[1:]])
        os.write(self.screen, b"q")
        self.assertEqual((top.wait(PATIENCE), self.echoes()), (0, True))

    def test_a_signal_leaves_the_terminal_as_it_was(self):
        for number in signal.SIGINT, signal.SIGTERM:
            top = self.start_on_terminal(24, 80)
            self.next_screen()
            top.send_signal(number)
            self.assertEqual((top.wait(PATIENCE), self.echoes()), (-number, True))


if __name__ == "__main__":
    unittest.main(verbosity=2)
