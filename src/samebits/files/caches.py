"""Package and download caches, which trials may fill and which are never rolled back."""

from __future__ import annotations

import functools
import os
import re

from samebits import variables

_VARIABLES = (
    "XDG_CACHE_HOME HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR TORCHINDUCTOR_CACHE_DIR "
    "TRITON_CACHE_DIR CUDA_CACHE_PATH NUMBA_CACHE_DIR PIP_CACHE_DIR UV_CACHE_DIR PYTHONPYCACHEPREFIX SAMEBITS_CACHE"
)
_IN_HOME = (".cache/samebits/kernels", ".cache", "Library/Caches", ".triton", ".nv", "scikit_learn_data", "nltk_data")
_BY_NAME = re.compile(r".*?/(?:__pycache__|site-packages|dist-packages)(?=/|$)")


@functools.cache
def _folders() -> tuple[list[str], str, str]:
    home, project = os.path.expanduser("~"), os.path.realpath(os.environ.get(variables.PROJECT) or ".")
    named = [os.environ.get(name) for name in _VARIABLES.split()] + [os.path.join(home, name) for name in _IN_HOME]
    folders = [os.path.realpath(folder) for folder in named if folder]
    compiler = os.path.join(os.path.realpath(os.environ.get("TMPDIR") or "/tmp"), "torchinductor_")
    return folders, compiler, project


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def cache_of(path: str) -> str | None:
    """The cache that the absolute `path` lies in. A project that itself stands inside a cache is no part of it."""
    folders, compiler, project = _folders()
    found = [folder for folder in folders if is_within(path, folder)]
    if path.startswith(compiler):
        found.append(compiler + path[len(compiler) :].partition(os.sep)[0])
    if match := _BY_NAME.match(path):
        found.append(match.group())
    return next((cache for cache in found if not (is_within(project, cache) and is_within(path, project))), None)


def is_cache(path: str) -> bool:
    return cache_of(path) is not None
