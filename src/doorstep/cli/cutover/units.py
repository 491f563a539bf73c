"""Find those of Doorstep's systemd units that would start at the next boot."""

from pathlib import Path


def enabled(folder: Path = Path("/etc/systemd/system")) -> list[str]:
    return sorted({link.name for link in folder.glob("*.wants/doorstep[-.]*")} - {"doorstep-issuer.service"})
