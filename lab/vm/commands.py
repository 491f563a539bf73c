"""Runs inside a VM: carries out the lab's commands, one JSON line each way on a virtio port."""

import glob
import json
import os
import subprocess


def carry_out(request):
    try:
        done = subprocess.run(
            request["command"],
            input=request["input"],
            cwd=request["cwd"],
            timeout=request["timeout"],
            capture_output=True,
            text=True,
            errors="replace",
        )
    except subprocess.TimeoutExpired as error:
        return [124, (error.stdout or b"").decode(errors="replace"), str(error)]
    except OSError as error:
        return [127, "", str(error)]
    return [done.returncode, done.stdout, done.stderr]


def main():
    (device,) = glob.glob("/dev/vport*")
    port = os.open(device, os.O_RDWR)
    with open(port, closefd=False) as requests, open(port, "w") as replies:
        print("ready", file=replies, flush=True)
        for line in requests:
            print(json.dumps(carry_out(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
