"""Ahead of time: traced functions as files, bundles, toolchains and the compile service."""

from gpudsl.aot.building import build
from gpudsl.aot.bundles import Bundle
from gpudsl.aot.entries import Entry
from gpudsl.aot.loading import Loaded, deserialize, load, serialize

__all__ = ["Bundle", "Entry", "Loaded", "build", "deserialize", "load", "serialize"]
