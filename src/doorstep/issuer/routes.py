"""Answer hosts with tokens, and verifiers with the discovery document and the keys."""

import json
import logging
import re
import secrets
import time
from collections import Counter
from typing import Any

from aiohttp import web

from doorstep.common.contracts import issuance
from doorstep.common.model import text
from doorstep.issuer.inputs import Inputs
from doorstep.issuer.keys import ALGORITHM, Keys
from doorstep.issuer.peers import KEYS_PATH
from doorstep.issuer.settings import host_name, may_be_one_host
from doorstep.issuer.verdicts import MISNAMED, Claim, RightsError, UnavailableError, Verdicts

LOG = logging.getLogger(__name__)
DISCOVERY_PATH = "/.well-known/openid-configuration"
# A verifier's clock may be this far behind.
_SKEW_SECONDS = 60
# Each request for a token has one of these outcomes, and its status.
OUTCOMES = {"issued": 200, "bad_request": 400, "no_certificate": 403, "denied": 403, "refused": 403, "unavailable": 503}
_CLAIMS = ("iss", "sub", "aud", "iat", "nbf", "exp", "jti", "instance_id", "project_id", "network_id", "port_id")
_AUDIENCE = re.compile(rf"[!-~]{{1,{issuance.MAX_AUDIENCE_LENGTH}}}")
_HEADERS = issuance.PORT_HEADER, issuance.INSTANCE_HEADER, issuance.PROJECT_HEADER, issuance.NETWORK_HEADER
_PUBLIC = {"Cache-Control": "public, max-age=300"}


class Routes:
    def __init__(self, inputs: Inputs, keys: Keys) -> None:
        self._inputs, self._keys = inputs, keys
        self.verdicts = Verdicts(lambda claim: inputs.setup.judge(claim))
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            return web.Response(status=405, text="Only GET is allowed here.\n", headers={"Allow": "GET, HEAD"})
        if request.path == issuance.ISSUER_PATH:
            outcome, body = await self._token(request)
            self.outcomes[outcome] += 1
            return web.Response(status=OUTCOMES[outcome], text=body, headers={"Cache-Control": "no-store"})
        if request.path == issuance.CHECK_PATH:
            return await self._check(request)
        if request.path == DISCOVERY_PATH:
            return web.json_response(_discovery(self._inputs.setup.settings.url), headers=_PUBLIC)
        if request.path == KEYS_PATH:
            return web.json_response({"keys": [key.public for key in self._keys.published]}, headers=_PUBLIC)
        return web.Response(status=404, text=f"No such path. See {DISCOVERY_PATH}.\n")

    def _refusal(self, hosts: frozenset[str]) -> tuple[str, str] | None:
        if not hosts:
            return "no_certificate", "The issuer needs a host's certificate, with a DNS name.\n"
        if any(may_be_one_host(host, each) for host in hosts for each in self._inputs.setup.settings.denied_hosts):
            LOG.warning("refused %s", json.dumps({"host": min(hosts), "reason": "the host is in denied_hosts"}))
            return "denied", "The issuer refuses this host.\n"
        return None

    async def _check(self, request: web.BaseRequest) -> web.Response:
        """Only the host's own commands read this answer, so it may give the reason."""
        hosts, of_host = _hosts_of(request), {issuance.FAULT_HEADER: "host"}
        if refusal := self._refusal(hosts):
            return web.Response(status=403, text=refusal[1], headers=of_host)
        try:
            objection = await self.verdicts.objection(claim) if (claim := _claim_of(request, hosts)) else None
        except UnavailableError as error:
            return web.Response(
                status=503, text=str(error)[:300], headers=of_host if isinstance(error, RightsError) else {}
            )
        if objection:
            return web.Response(status=403, text=objection, headers=of_host if MISNAMED in objection else {})
        return web.Response(text="The issuer would sign.\n")

    async def _token(self, request: web.BaseRequest) -> tuple[str, str]:
        """Return the outcome and the body. The guest reads the body, so only the log has the cloud's details."""
        settings, hosts = self._inputs.setup.settings, _hosts_of(request)
        if refusal := self._refusal(hosts):
            return refusal
        audiences = request.query.getall("audience", ())
        if len(audiences) != 1 or not _AUDIENCE.fullmatch(audiences[0]):
            length = issuance.MAX_AUDIENCE_LENGTH
            return "bad_request", f"Give one audience, of 1 to {length} printable ASCII characters and no space.\n"
        if not (claim := _claim_of(request, hosts)):
            return "bad_request", "The host did not say who is asking.\n"
        about = {"host": min(hosts), "port_id": claim.port_id, "instance_id": claim.instance_id}
        try:
            objection = await self.verdicts.objection(claim)
        except UnavailableError as error:
            LOG.warning("unavailable %s", json.dumps(about | {"reason": str(error)[:300]}))
            return "unavailable", "The issuer cannot reach the cloud. Try again.\n"
        if objection:
            LOG.warning("refused %s", json.dumps(about | {"reason": objection}))
            return "refused", "The cloud does not confirm this port's instance.\n"
        now = int(time.time())
        key, claims = self._keys.signer(now), _claims(claim, settings.url, audiences[0], now)
        LOG.info("issued %s", json.dumps({"host": min(hosts), "kid": key.public["kid"], **claims}))
        return "issued", key.sign(claims)


def _hosts_of(request: web.BaseRequest) -> frozenset[str]:
    listed = (request.get_extra_info("peercert") or {}).get("subjectAltName", ())
    return frozenset(host_name(name) for kind, name in listed if kind == "DNS")


def _claim_of(request: web.BaseRequest, hosts: frozenset[str]) -> Claim | None:
    said = [request.headers.get(name, "") for name in _HEADERS]
    return Claim(hosts, *said) if all(map(text.is_token, said)) else None


def _claims(claim: Claim, url: str, audience: str, now: int) -> dict[str, Any]:
    """The project comes first in the subject, so that a verifier can bind it by a prefix."""
    return {
        "iss": url,
        "sub": f"project:{claim.project_id}:instance:{claim.instance_id}",
        "aud": audience,
        "iat": now,
        "nbf": now - _SKEW_SECONDS,
        "exp": now + issuance.TOKEN_SECONDS,
        "jti": secrets.token_urlsafe(16),
        "instance_id": claim.instance_id,
        "project_id": claim.project_id,
        "network_id": claim.network_id,
        "port_id": claim.port_id,
    }


def _discovery(url: str) -> dict[str, Any]:
    return {
        "issuer": url,
        "jwks_uri": url + KEYS_PATH,
        "response_types_supported": ["id_token"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": [ALGORITHM],
        "claims_supported": _CLAIMS,
    }
