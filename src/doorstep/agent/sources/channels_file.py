"""Follow `channels_file`, and keep its last good content in force."""

import contextlib
import hashlib
import logging
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from doorstep.common.config import files
from doorstep.common.config.channels_file import MAX_BYTES, EmptyFileError, load, parse_channels_file
from doorstep.common.contracts import paths
from doorstep.common.errors import HostError, InputError
from doorstep.common.model.channels import Channel
from doorstep.hypervisor.state import StateDirectory

LOG = logging.getLogger(__name__)


class ChannelsFile:
    def __init__(self, directory: StateDirectory) -> None:
        self.channels: tuple[Channel, ...] = ()
        # This says why the file as it now stands is not in force.
        self.refusal: str | None = None
        # This is the SHA-256 of the content in force, which a deployment tool can wait for.
        self.digest: str | None = None
        self._directory = directory
        self._watch = files.FileWatch()
        self._unsaved: bytes | None = None
        self._starting = True
        with contextlib.suppress(InputError, UnicodeError):
            data = files.read(directory.locate(paths.LAST_GOOD_CHANNELS), MAX_BYTES)
            # Release 0.2 also took UTF-16, and stored the file as it came.
            stored = data.decode("utf-16").encode() if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else data
            self.channels, self.digest = parse_channels_file(stored), hashlib.sha256(data).hexdigest()

    def follow(self, path: Path | None) -> None:
        if path is None:
            if self.channels:
                self._unsaved = b"[channels]\n"
            self.channels, self.refusal, self.digest = (), None, None
            self._watch.forget()
        elif self._starting and files.is_being_written(path):
            return
        elif self._watch.has_changed([path]):
            self._take(path)
        self._starting = False
        if self._unsaved is not None:
            with contextlib.suppress(HostError):
                self._directory.write(paths.LAST_GOOD_CHANNELS, self._unsaved, durable=True)
                self._unsaved = None

    def _take(self, path: Path) -> None:
        try:
            self._unsaved, channels = load(path)
        except InputError as error:
            harmless = isinstance(error, EmptyFileError) and not self.channels
            self.refusal = None if harmless else f"{error} (the last good channels stay in force)"
            return
        self.refusal, self.digest = None, hashlib.sha256(self._unsaved).hexdigest()
        if channels != self.channels:
            self.channels = channels
            LOG.info("%s: %d channels", path, len(channels))
