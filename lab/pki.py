"""A throw-away certificate authority."""

import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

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
        old, now = x509.load_pem_x509_certificate(certificate.read_bytes()), datetime.now(UTC)
        dates = now - timedelta(2), now - timedelta(1)
        builder = x509.CertificateBuilder(old.issuer, old.subject, old.public_key(), 1, *dates, list(old.extensions))
        key = serialization.load_pem_private_key(self._key.read_bytes(), None)
        certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))

    def server_context(self, name, clients=None, address=None):
        """With `clients`, another Authority, the server demands a certificate that it issued."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue(name, address))
        if clients:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(clients.file)
        return context
