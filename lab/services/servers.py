"""Each function starts a real server on the lab's address."""

import gzip
import hashlib
import io
import json
import signal
import sys
import tarfile
import zipfile
from pathlib import Path

from lab.system import run

_APACHE_MODULES = Path("/usr/lib/apache2/modules")
_GRPC = """
import concurrent.futures, grpc, pathlib, sys
address, certificate, key = sys.argv[1:]
say = {"Say": grpc.unary_unary_rpc_method_handler(lambda data, _: data)}
server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("lab.Echo", say)])
pair = pathlib.Path(key).read_bytes(), pathlib.Path(certificate).read_bytes()
server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
server.start()
server.wait_for_termination()
"""


class Server:
    """It can be stopped, and started again. `command(folder, port)` returns its words."""

    def __init__(self, lab, name, command, port=None, listens=True):
        self.lab, self.address, self.port = lab, lab.address, port or lab.free_port()
        self.folder, self._listens = lab.folder(lab.unique(name)), listens
        self.daemon = lab.daemon(self.folder.name, *command(self.folder, self.port))

    def __str__(self):
        return f"{self.address}:{self.port}"

    def wait(self):
        def is_up():
            return run("ss", "-Hln", "--tcp" if self._listens else "--udp", f"sport = :{self.port}").stdout

        self.daemon.wait_until(is_up, "it to listen", 180)
        return self

    def stop(self):
        self.daemon.stop(signal.SIGTERM)

    def start(self):
        self.daemon.start()


def _written(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def rsyslog(lab):
    """It keeps what it gets in the file `lines`."""

    def command(folder, port):
        listen = f'module(load="imtcp") input(type="imtcp" port="{port}")'
        conf = _written(folder / "conf", listen, f'action(type="omfile" file="{folder}/lines")')
        return "rsyslogd", "-n", "-iNONE", "-f", conf

    return Server(lab, "rsyslog", command)


def chrony(lab):
    def command(folder, port):
        settings = "local stratum 3", "allow all", f"port {port}", "cmdport 0", "bindcmdaddress /"
        # With -x it never touches the machine's clock.
        return "chronyd", "-d", "-x", "-u", "root", *settings, f"pidfile {folder}/pid"

    return Server(lab, "chrony", command, listens=False)


def unbound(lab):
    """It knows known.example, and big.example, whose answer needs TCP. It asks no other server."""

    def command(folder, port):
        records = ["known.example. A 192.0.2.1", *(f"big.example. TXT {n:0200}" for n in range(20))]
        own = f"interface: {lab.address}@{port}", 'username: ""', 'chroot: ""', 'pidfile: ""', "use-syslog: no"
        zone = "access-control: 0.0.0.0/0 allow", 'local-zone: "." static', *(f'local-data: "{r}"' for r in records)
        return "unbound", "-d", "-c", _written(folder / "conf", "server:", *own, *zone)

    return Server(lab, "unbound", command)


def grpc(lab, certificate_and_key):
    return Server(
        lab, "grpc", lambda _, port: (sys.executable, "-c", _GRPC, f"{lab.address}:{port}", *certificate_and_key)
    )


def apache(lab, sites):
    """Each site is a name, its folder, and its certificate with its key, or none. The first is the default."""

    def command(folder, port):
        lines = [
            f"LoadModule {m}_module {_APACHE_MODULES}/mod_{m}.so"
            for m in ("mpm_event", "authz_core", "ssl", "dir", "mime")
        ]
        lines += [
            f"Listen {lab.address}:{port}",
            f"ErrorLog {folder}/errors",
            f"PidFile {folder}/pid",
            "ServerName lab",
        ]
        lines += [
            "User nobody",
            "Group nogroup",
            "KeepAliveTimeout 300",
            "TypesConfig /dev/null",
            "AddType text/html .html",
        ]
        for name, root, pair in sites:
            tls = ["SSLEngine on", f"SSLCertificateFile {pair[0]}", f"SSLCertificateKeyFile {pair[1]}"] if pair else []
            lines += ["<VirtualHost *>", f"ServerName {name}", f"DocumentRoot {root}", *tls, "</VirtualHost>"]
        return "apache2", "-d", folder, "-f", _written(folder / "conf", *lines), "-DFOREGROUND"

    return Server(lab, "apache", command)


def s3(lab, pair):
    program = "env", "S3_IGNORE_SUBDOMAIN_BUCKETNAME=true", Path(sys.executable).with_name("moto_server")
    return Server(lab, "s3", lambda _, port: (*program, "-H", lab.address, "-p", port, "-c", pair[0], "-k", pair[1]))


def registry(lab, pair):
    def command(folder, port):
        http = {"addr": f"{lab.address}:{port}", "tls": {"certificate": str(pair[0]), "key": str(pair[1])}}
        options = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": http}
        return "docker-registry", "serve", _written(folder / "config.yml", json.dumps(options))

    return Server(lab, "registry", command)


def ftp(lab, root):
    """Its data ports are the two above its own, and it tells clients their numbers."""
    port, first, last = (lab.free_port() for _ in range(3))
    words = (
        sys.executable,
        "-m",
        "pyftpdlib",
        "-i",
        lab.address,
        "-p",
        port,
        "-r",
        f"{first}-{last}",
        "-d",
        root,
    )
    return Server(lab, "ftp", lambda *_: words, port)


def nfs(lab):
    """It exports the folder `share` below its own as /share."""

    def command(folder, port):
        (folder / "share").mkdir(mode=0o777)
        core = (
            f"NFS_Port = {port}; Bind_addr = {lab.address}; Protocols = 4; Enable_NLM = false; Enable_RQUOTA = false;"
        )
        export = f"Export_Id = 1; Path = {folder}/share; Pseudo = /share; Access_Type = RW; Squash = No_Root_Squash;"
        conf = _written(
            folder / "conf",
            f"NFS_CORE_PARAM {{ {core} Enable_UDP = false; }}",
            f"NFSv4 {{ Graceless = true; Lease_Lifetime = 20; RecoveryRoot = {folder}; }}",
            f"EXPORT {{ {export} SecType = sys; FSAL {{ Name = VFS; }} }}",
        )
        return "ganesha.nfsd", "-F", "-f", conf, "-L", "STDOUT", "-p", folder / "pid"

    return Server(lab, "nfs", command)


def fill_mirror(root):
    """Make it an apt repository and a Python index, each with the one package lab-hello."""
    (source := root / "source/DEBIAN").mkdir(parents=True)
    control = "Package: lab-hello\nVersion: 1\nArchitecture: all\nMaintainer: lab\nDescription: a package of the lab\n"
    (source / "control").write_text(control)
    (root / "source/lab-hello").write_text("hello\n")
    run("dpkg-deb", "--root-owner-group", "--build", root / "source", root / "lab-hello.deb")
    deb = (root / "lab-hello.deb").read_bytes()
    more = f"Filename: ./lab-hello.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    (root / "Packages.gz").write_bytes(gzip.compress((control + more).encode()))
    (index := root / "simple/lab-hello").mkdir(parents=True)
    with zipfile.ZipFile(index / (name := "lab_hello-1-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("lab_hello-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lab-hello\nVersion: 1\n")
        wheel.writestr("lab_hello-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("lab_hello-1.dist-info/RECORD", "")
    (index / "index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    return root


def container_layer(path):
    with tarfile.open(path, "w") as layer:
        layer.addfile(tarfile.TarInfo("hello"), io.BytesIO())
    return path
