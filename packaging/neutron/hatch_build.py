"""Take the version, the entry points and the code from the main project."""

import runpy
import tempfile
import tomllib
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parents[2]
_PARTS = runpy.run_path(str(ROOT / "packaging/neutron_archive.py"))["PARTS"]


class Metadata(MetadataHookInterface):
    def update(self, metadata):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        metadata.update({key: project[key] for key in ("requires-python", "entry-points")})
        metadata["version"] = runpy.run_path(str(ROOT / "packaging/version.py"))["version"]()


class Code(BuildHookInterface):
    def initialize(self, _target, build_data):
        self._folder = tempfile.TemporaryDirectory()
        stamp = Path(self._folder.name, "_version.py")
        stamp.write_text(f'VERSION = "{self.metadata.version}"\n')
        for path in (stamp, *(ROOT / "src/doorstep" / name for name in _PARTS)):
            build_data["force_include"][str(path)] = f"doorstep/{path.name}"

    def finalize(self, *_):
        self._folder.cleanup()
