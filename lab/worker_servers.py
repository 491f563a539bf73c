"""Real servers that give each connection a worker of its own, as Nova's often do. Every answer is one document."""

WORKERS = 4
# This is about Nova's largest user data.
DOCUMENT = b"x" * 48_000
_APACHE = """
ServerName nova
Listen {address}:{port}
PidFile {folder}/pid
DefaultRuntimeDir {folder}
ErrorLog {folder}/errors
User nobody
Group nogroup
LoadModule mpm_prefork_module /usr/lib/apache2/modules/mod_mpm_prefork.so
LoadModule authz_core_module /usr/lib/apache2/modules/mod_authz_core.so
LoadModule alias_module /usr/lib/apache2/modules/mod_alias.so
StartServers {workers}
MinSpareServers {workers}
MaxRequestWorkers {workers}
KeepAlive On
KeepAliveTimeout 60
AliasMatch .* {folder}/document
"""
_APPLICATION = """
def application(environ, start):
    body = open("{folder}/document", "rb").read()
    start("200 OK", [("Content-Length", str(len(body)))])
    return [b"" if environ["REQUEST_METHOD"] == "HEAD" else body]
"""


class WorkerServer:
    """`kind` is "apache", with prefork, or "uwsgi", with http11-socket. Each keeps an idle connection for a minute."""

    def __init__(self, lab, kind):
        self.address, self.port, folder = lab.address, lab.free_port(), lab.folder(kind)
        (folder / "document").write_bytes(DOCUMENT)
        file = folder / "configuration"
        template = _APACHE if kind == "apache" else _APPLICATION
        file.write_text(template.format(address=self.address, port=self.port, folder=folder, workers=WORKERS))
        uwsgi = "uwsgi_python3", "--master", "--die-on-term", f"--processes={WORKERS}", f"--wsgi-file={file}"
        uwsgi += f"--http11-socket={self.address}:{self.port}", "--socket-timeout=60", "--disable-logging"
        daemon = lab.daemon(kind, *(("apache2", "-DFOREGROUND", "-f", file) if kind == "apache" else uwsgi))
        daemon.wait_until(lambda: lab.is_listening(self.port), f"{kind} to listen")
