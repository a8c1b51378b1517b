"""A startup kit's certificate vouches for its site's masking key.

Whoever provisioned the kits can make any certificate, so against the coordinator only pinned keys help.
"""

from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.verification import VerificationError
from nvflare.lighter import utils


@dataclass(frozen=True)
class KitEndorser:
    startup: Path

    def endorse(self, statement: str) -> dict[str, str]:
        key = utils.load_private_key_file(self.startup / "client.key")
        chain = (self.startup / "client.crt").read_text(encoding="ascii")
        return {"certificates": chain, "signature": utils.sign_content(statement, key)}

    def is_endorsed(self, site: str, statement: str, endorsement: dict[str, str]) -> bool:
        root = utils.load_crt(self.startup / "rootCA.pem")
        try:
            own, *issuers = x509.load_pem_x509_certificates(endorsement["certificates"].encode())
            utils.verify_cert_chain(own, issuers, root)
            utils.verify_content(statement, endorsement["signature"], own.public_key())
        except (KeyError, TypeError, ValueError, InvalidSignature, VerificationError):
            return False
        return [name.value for name in own.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)] == [site]
