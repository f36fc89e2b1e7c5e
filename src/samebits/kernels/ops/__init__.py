"""Aten's ops in terms of the kernels. Each module adds its ops to the table, and checks their arguments."""

import functools
import importlib
import pkgutil


@functools.cache
def load() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
