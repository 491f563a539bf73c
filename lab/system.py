"""Running commands and daemons in the lab's namespaces, and waiting for conditions."""

import contextlib
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

from doorstep.hypervisor import netns

HAS_IPV6 = Path("/proc/net/if_inet6").exists()


def wait_until(condition, what, timeout=20.0, interval=0.02):
    """Return the condition's first true value. `what` names it in the error."""
    deadline = time.monotonic() + timeout
    while True:
        spent = _cpu_of_commands()
        if value := condition():
            return value
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        # A condition that runs a costly command would otherwise take a whole core from what it waits for.
        time.sleep(max(interval, min(3 * (_cpu_of_commands() - spent), 1)))


def _cpu_of_commands():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def inside(namespace):
    return netns.inside(namespace) if namespace else contextlib.nullcontext()


def run(*command, namespace=None, env=None, check=True, timeout=120, text=True, **options):
    with inside(namespace):
        done = subprocess.run(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=text,
            timeout=timeout,
            **options,
        )
    if check and done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} exited {done.returncode}: {done.stderr}{done.stdout}")
    return done


def ip(*lines, namespace=None):
    run("ip", "-batch", "-", input="\n".join(lines) + "\n", namespace=namespace)


def sysctl(namespace, **values):
    """Keys are paths below /proc/sys/net, with "__" for "/". IPv6's are left out on a kernel that has none."""
    with inside(namespace):
        for key, value in values.items():
            if HAS_IPV6 or not key.startswith("ipv6"):
                Path("/proc/sys/net", key.replace("__", "/")).write_text(str(value))


def processes_in(namespace):
    return [int(pid) for pid in run("ip", "netns", "pids", namespace).stdout.split() if int(pid) != os.getpid()]


def kill(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def has_ended(pid):
    """Its sockets are closed too. A dying process loses its command line before them."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except OSError:
        return True


class Daemon:
    """A background process in its own group, with its output in a log file. It can be started again."""

    def __init__(self, *command, log, namespace=None, env=None, cwd=None):
        self.command = [str(word) for word in command]
        self.log = Path(log)
        self._namespace, self._env, self._cwd = namespace, env or {}, cwd
        self.process = None
        self.start()

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def start(self):
        with inside(self._namespace), open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env={**os.environ, **self._env},
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def require_running(self, what):
        if not self.running:
            raise RuntimeError(f"{self.command[0]} exited before {what}:\n{self.output()[-4000:]}")

    def wait_until(self, condition, what, timeout=60.0):
        """As wait_until, but fails at once, with the log, if the daemon dies."""

        def alive_and_true():
            self.require_running(what)
            return condition()

        return wait_until(alive_and_true, what, timeout)

    def stop(self, number=signal.SIGKILL):
        if self.running:
            os.killpg(self.pid, number)
        return self.process.wait(30)
