"""Limiting the RAM device for one test."""

import gc

import pytest
from pytdict import memory


@pytest.fixture(autouse=True)  # in each file that imports it
def whole_budget():
    yield
    memory.set_total(0, "ram")
    memory.set_fraction(1, "ram")


def limit_ram(room):
    gc.collect()
    memory.set_total(memory.info("ram").requested + room, "ram")
