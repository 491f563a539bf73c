import os
import signal
import subprocess
from pathlib import Path

import pytest

from doorstep.common import syscalls


def test_a_memory_file_can_be_opened_by_name_and_is_not_inherited():
    with open(syscalls.memfd_create("test"), "wb", buffering=0) as file:
        file.write(b"secret")
        assert Path(f"/proc/self/fd/{file.fileno()}").read_bytes() == b"secret"
        assert not os.get_inheritable(file.fileno())


def test_a_process_is_signalled_through_its_descriptor_until_it_is_gone():
    with subprocess.Popen(["sleep", "30"]) as process, open(syscalls.pidfd_open(process.pid), "rb") as handle:
        syscalls.pidfd_send_signal(handle.fileno(), signal.SIGTERM)
        assert process.wait() == -signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            syscalls.pidfd_send_signal(handle.fileno(), signal.SIGTERM)
    with pytest.raises(ProcessLookupError):
        syscalls.pidfd_open(process.pid)
