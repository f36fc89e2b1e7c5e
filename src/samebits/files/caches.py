"""Download and compiler caches. What a trial adds to one stays there; what it changes in one is restored."""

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
#: People point those variables at folders that hold their own work too. So a folder is a cache only if it has one of
#: these names, and otherwise only its subfolders that have.
_NAME = re.compile(
    r".*cache.*|\.?(hf|hf[_-].*|huggingface|torch|torch_home|torch_extensions|(torch)?inductor.*|triton|numba|nv|pip|uv)"
    r"|hub|xet|modules|assets|(hf_)?datasets|(models|datasets|spaces)--.*|\.locks|kernels|scikit_learn_data|nltk_data",
    re.IGNORECASE,
)
_BYTECODE = re.compile(r".*?/__pycache__(?=/|$)")


@functools.cache
def _folders() -> tuple[list[str], str, str]:
    home, project = os.path.expanduser("~"), os.path.realpath(os.environ.get(variables.PROJECT) or ".")
    named = [os.environ.get(name) for name in _VARIABLES.split()] + [os.path.join(home, name) for name in _IN_HOME]
    folders = [os.path.realpath(folder) for folder in named if folder]
    compiler = os.path.join(os.path.realpath(os.environ.get("TMPDIR") or "/tmp"), "torchinductor_")
    return folders, compiler, project


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it, going by their text."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def shown(path: str, project: str) -> str:
    """Relative to the project, if it lies within."""
    return os.path.relpath(path, project) if is_within(path, project) else path


def cache_of(path: str) -> str | None:
    """The cache that the absolute `path` lies in. A project that itself stands inside a cache is no part of it."""
    folders, compiler, project = _folders()
    found = []
    for folder in folders:
        if is_within(path, folder):
            inner = os.path.join(folder, path[len(folder) :].lstrip(os.sep).partition(os.sep)[0])
            found += [each for each in (folder, inner) if _NAME.fullmatch(os.path.basename(each))]
    if path.startswith(compiler):
        found.append(compiler + path[len(compiler) :].partition(os.sep)[0])
    if match := _BYTECODE.match(path):
        found.append(match.group())
    return next((cache for cache in found if not (is_within(project, cache) and is_within(path, project))), None)


def is_cache(path: str) -> bool:
    """Whether the absolute `path` lies in a cache."""
    return cache_of(path) is not None
