"""A throw-away certificate authority."""

import ssl

from lab.system import run

_NEW_KEY = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2")


class Authority:
    def __init__(self, lab):
        self.directory = lab.folder(lab.unique("pki"))
        self.file, self._key = self.directory / "ca.pem", self.directory / "ca.key"
        run(*_NEW_KEY, "-subj", f"/CN={self.directory.name}", "-keyout", self._key, "-out", self.file)

    def issue(self, name, address=None, usage=None):
        """Return the paths of a certificate for a name, an address or both, and of its key."""
        certificate, key = self.directory / f"{name}.pem", self.directory / f"{name}.key"
        listed = ",".join(f"{kind}:{value}" for kind, value in (("DNS", name), ("IP", address)) if value)
        extensions = ("-addext", f"subjectAltName={listed}", "-addext", "basicConstraints=CA:FALSE")
        extensions += ("-addext", f"extendedKeyUsage={usage}") if usage else ()
        signer = ("-CA", self.file, "-CAkey", self._key)
        run(
            *_NEW_KEY,
            "-subj",
            f"/CN={name}" if name else "/O=lab",
            *extensions,
            *signer,
            "-keyout",
            key,
            "-out",
            certificate,
        )
        return certificate, key

    def expire(self, certificate):
        """Sign the certificate again, so that it ended yesterday."""
        signer = "-CA", self.file, "-CAkey", self._key
        run("openssl", "x509", "-in", certificate, *signer, "-days", "-1", "-out", certificate.with_suffix(".new"))
        certificate.with_suffix(".new").replace(certificate)

    def server_context(self, name, clients=None, address=None):
        """With `clients`, another Authority, the server demands a certificate that it issued."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue(name, address))
        if clients:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(clients.file)
        return context
