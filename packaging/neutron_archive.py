"""Write doorstep-neutron as a source archive that needs no history: `python3 packaging/neutron_archive.py FILE`.

Kolla's image build takes a plugin only as a folder whose root pip can install.
"""

import io
import json
import runpy
import sys
import tarfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These parts of the package need none of the agent's libraries.
PARTS = ("__init__.py", "common", "neutron", "osc")


def project_file(version):
    main, own = (tomllib.loads((ROOT / each / "pyproject.toml").read_text()) for each in (".", "packaging/neutron"))
    project = {key: own["project"][key] for key in ("name", "description", "dependencies")}
    tables = {
        "build-system": own["build-system"],
        "project": project | {"version": version, "requires-python": main["project"]["requires-python"]},
        **{f'project.entry-points."{group}"': points for group, points in main["project"]["entry-points"].items()},
        "tool.hatch.build.targets.wheel": {"packages": ["doorstep"]},
    }
    lines = (
        f"[{name}]\n" + "".join(f'"{k}" = {json.dumps(v)}\n' for k, v in keys.items()) for name, keys in tables.items()
    )
    return "".join(lines)


def write(path):
    version = runpy.run_path(str(ROOT / "packaging/version.py"))["version"]()
    with tarfile.open(path, "w:gz") as archive:
        for part in PARTS:
            place = f"doorstep-neutron/doorstep/{part}"
            archive.add(
                ROOT / "src/doorstep" / part, place, filter=lambda each: None if "__pycache__" in each.name else each
            )
        for name, text in (
            ("pyproject.toml", project_file(version)),
            ("doorstep/_version.py", f'VERSION = "{version}"\n'),
        ):
            entry = tarfile.TarInfo(f"doorstep-neutron/{name}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))


if __name__ == "__main__":
    write(*sys.argv[1:])
