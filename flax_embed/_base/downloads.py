"""The files of a model or a tokenizer, in a folder or on Hugging Face."""

import errno
import logging
import re
from functools import partial
from pathlib import Path

import huggingface_hub  # Lazy, unlike its `errors`, which import an HTTP client.

from flax_embed._base.caches import cache_folder
from flax_embed._base.errors import InputError
from flax_embed._base.storage import PathLike, finish_replacing, local_path

logger = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LONGEST_WAIT = 30  # Seconds for the Hub's first answer.
_LONGEST_TIMEOUT = 24 * 60 * 60


class Source:
    """A folder of files, which a reader asks for by name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def file(self, name: str) -> Path | None:
        """Returns the path of a file, or None if there is no such file."""
        path = self.folder / name
        return path if path.exists() or path.is_symlink() else None

    def lacks(self, message: str) -> InputError:
        """Returns the error for a file that is needed and absent."""
        return InputError(message)


class _Repository(Source):
    """One commit on the Hub. A file is downloaded when it is asked for, so no pickle ever is."""

    def __init__(self, name: str, revision: str | None, files: set[str]) -> None:
        super().__init__(Path())
        self._name = name
        self._revision = revision
        self._files = files

    def file(self, name: str) -> Path | None:
        if name not in self._files:
            return None
        try:
            path = self._download(name)
        except Exception as error:  # Its HTTP client's errors vary with its version.
            raise InputError(f"Its {name} was not downloaded. {_advice(error)}") from None
        # The first download lets the cache record the branch's commit, and the rest keep to that.
        self.folder = path.parents[name.count("/")]
        self._revision = self.folder.name
        return path

    def _download(self, name: str) -> Path:
        """Goes to our own cache if Hugging Face's cannot be written, as in a read-only home."""
        fetch = partial(huggingface_hub.hf_hub_download, self._name, name, revision=self._revision)
        try:
            return Path(fetch())
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
                raise
            return Path(fetch(cache_dir=cache_folder("hub")))


class _CachedRepository(Source):
    """What was downloaded earlier, for when the Hub does not answer."""

    def __init__(self, name: str, folder: Path, failure: Exception) -> None:
        super().__init__(folder)
        self._name = name
        self._failure = failure

    def file(self, name: str) -> Path | None:
        # The cache may know of a file that it does not hold.
        if _cached_folder(self._name, self.folder.name, name) is None:
            raise self.lacks(f"It has no {name}.")
        return super().file(name)

    def lacks(self, message: str) -> InputError:
        return InputError(f"Only part of it is in the cache. {_advice(self._failure)}")


def open_source(source: PathLike, revision: str | None = None) -> Source:
    """Opens a folder, or a Hugging Face name at a branch, tag or commit."""
    path = local_path(source)
    if path.is_dir():
        if revision is not None:
            raise InputError(
                f"{source} is a folder, and `revision={revision!r}` needs a Hugging Face name."
            )
        finish_replacing(path)
        return Source(path)
    if path.exists():
        raise InputError(f"{source} is a file. Give the folder that holds it.")
    if not isinstance(source, str) or not _NAME.fullmatch(source):
        raise InputError(f"The folder {source} does not exist.")
    return _open_repository(source, revision)


def limit_timeouts() -> None:
    """Lowers to a day any of Hugging Face's timeouts that was set to mean "for ever".

    Past 2³¹ milliseconds its HTTP client overflows, and cannot connect at all. No argument helps:
    `hf_hub_download` prefers these settings to its own.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _LONGEST_TIMEOUT)


def _open_repository(name: str, revision: str | None) -> Source:
    from huggingface_hub import constants, errors

    limit_timeouts()
    wait = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    try:
        listing = huggingface_hub.model_info(name, revision=revision, timeout=wait)
    except Exception as error:
        if folder := _cached_folder(name, revision, "config.json"):
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning("Using the cached %s: %s", name, _reason(error))
            return _CachedRepository(name, folder, error)
        advice = _advice(error)
        if "/" not in name:
            advice += f" A name starts with its owner, as in sentence-transformers/{name}."
        raise InputError(
            f"{name} is not a folder, and Hugging Face did not provide it. {advice}"
        ) from None
    return _Repository(name, revision, {file.rfilename for file in listing.siblings or ()})


def _cached_folder(name: str, revision: str | None, file: str) -> Path | None:
    """Returns a revision's folder in the cache, unless that is known to be without its `file`."""
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=[file], local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.rstrip(".") or type(error).__name__


def _advice(error: Exception) -> str:
    """Says what a failed request means, and what to do about it."""
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # type: ignore[assignment]
    if isinstance(error, errors.GatedRepoError):
        return f"The model is gated: accept its terms on its page, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "It has no such revision. Give one of its branches, tags or commits."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set: unset it to download the model."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return f"Check the name; if the model is private or gated, {log_in}."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"The cache cannot be written ({_reason(error)}). HF_HOME chooses another folder."
    return (
        f"The connection failed ({_reason(error)}). Check the network and try again, "
        "or give a folder that holds the model."
    )
