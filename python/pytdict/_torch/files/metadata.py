"""What files say beyond keys and values: metadata, a tensorclass's name, and unbatched tensors.

A dict that was opened keeps the first two as attributes, until it is saved.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensordict import UnbatchedTensor, is_tensorclass
from torch import Tensor

from pytdict import _core
from pytdict._dict.classes import TensorDict as Handle
from pytdict._torch import unbatched
from pytdict._torch.private_api import access
from pytdict._torch.private_api.classes import TheirStack

METADATA_KEY = "_tdict_metadata"  # in a directory's meta.json


def keep_metadata(td: Any, text: str | None) -> Any:
    if text:
        access.unwrapped(td)._file_metadata = text
    return td


def as_text(metadata: Mapping[str, str]) -> str:
    """Metadata as JSON, checked by the library, which must be able to read it back."""
    handle = Handle({})
    handle._set_metadata(json.dumps(dict(metadata)))
    return handle._get_metadata() or "{}"


def _meta_of_root(folder: Path) -> Path:
    """A tensorclass would take the metadata for a field, so its dict has that."""
    own, wrapped = folder / "meta.json", folder / "_tensordict" / "meta.json"
    return (
        wrapped if wrapped.exists() and "_tensordict" not in json.loads(own.read_bytes()) else own
    )


def metadata_in(path: Any) -> str | None:
    """The metadata of a path that tensordict has loaded, even if the library cannot open it."""
    if not isinstance(path, str | os.PathLike):
        return None
    if Path(path, "meta.json").exists():
        text = json.loads(_meta_of_root(Path(path)).read_bytes()).get(METADATA_KEY)
        return text if isinstance(text, str) else None
    flags = _core.STRUCTURE_ONLY | _core.SKIP_PICKLES
    try:
        return _core.open(os.fsencode(path), _core.READ_ONLY, flags, (), 0, 0, 0)[2]
    except RuntimeError:
        return None


def add_metadata(result: Any, text: str | None, folder: Path) -> Any:
    """Add metadata to a directory that tensordict has written, and to its `result`."""
    if text:
        meta = _meta_of_root(folder)
        meta.write_text(json.dumps({METADATA_KEY: text} | json.loads(meta.read_bytes())))
    return keep_metadata(result, text)


def keep_class(td: Any, name: str, keys: Iterable[str]) -> None:
    td._saved_class = name, tuple(keys)


def as_plain(data: Any, td: Any) -> Any:
    """Give `td`, which is to be saved in place of `data`, the class name and metadata of that."""
    if is_tensorclass(data):
        is_stack = isinstance(td, TheirStack)
        for level in td.tensordicts if is_stack else [td]:
            keep_class(level, str(type(data)), access.fields_of(data))
    return keep_metadata(td, metadata_of(data))


def metadata_of(data: Any) -> str | None:
    return getattr(access.unwrapped(data), "_file_metadata", None)


def put_on_handle(data: Any, handle: Any) -> Any:
    td = access.unwrapped(data)
    name, keys = getattr(td, "_saved_class", None) or (None, ())
    if is_tensorclass(data):
        handle._set_class(str(type(data)))
    elif name and set(handle._keys()) <= set(keys):
        handle._set_class(name)
    if text := metadata_of(data):
        handle._set_metadata(text)
    return handle


def would_be_lost(td: Any, in_one_file: bool) -> bool:
    """Whether tensordict's own save would drop metadata, a class name or an unbatched tensor."""
    return bool(
        (in_one_file and td._file_metadata)
        or any(getattr(level, "_saved_class", None) for level in access.dense_levels(td))
        or not unbatched.CLASSES.isdisjoint(map(type, access.tensors_in(td)))
    )


def mark_unbatched(td: Any) -> Any:
    """Make UnbatchedTensors of leaves that do not fit the batch size, as older files have."""
    for level in access.dense_levels(td):
        batch = level.batch_size
        misfits = {
            key: UnbatchedTensor(it, batch)
            for key, it in access.entries(level).items()
            if batch and type(it) is Tensor and not it.is_nested and it.shape[: len(batch)] != batch
        }
        if misfits:
            access.replace_entries(level, misfits)
    return td


def has_unbatched_entry(meta: dict[str, Any]) -> bool:
    """Whether a meta.json has one as older releases saved them, which later ones misread."""
    batch = meta.get("shape")
    if not isinstance(batch, list):
        return False
    entries = (it for it in meta.values() if isinstance(it, dict) and not it.get("is_nested"))
    return any(
        it.get("type") == "UnbatchedTensor"
        or (isinstance(it.get("shape"), list) and it["shape"][: len(batch)] != batch)
        for it in entries
    )
