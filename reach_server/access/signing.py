"""The gateway's own key. It is made when it is first needed, and shared through the store."""

import base64
import hashlib
import hmac
from typing import TYPE_CHECKING

from reach_server.model.values import Json
from reach_server.store.interface import Put, Store, try_commit

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

_ALGORITHM = "ES256"


class Signer:
    """The libraries are imported late: a gateway that signs nothing should not pay for them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._key: EllipticCurvePrivateKey | None = None

    async def jwks(self) -> dict[str, Json]:
        from jwt.algorithms import ECAlgorithm

        key = await self._private_key()
        public = ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
        return {"keys": [public | {"kid": _key_id(key), "alg": _ALGORITHM, "use": "sig"}]}

    async def jwt(self, claims: dict[str, Json]) -> str:
        import jwt

        key = await self._private_key()
        return jwt.encode(claims, key, _ALGORITHM, {"kid": _key_id(key)})

    async def mac(self, text: str) -> str:
        """For what only the gateway itself has to verify."""
        secret = (await self._private_key()).private_numbers().private_value.to_bytes(32)
        own_key = hmac.digest(secret, b"mac", "sha256")
        return base64.b32encode(hmac.digest(own_key, text.encode(), "sha256")[:20]).decode().lower()

    async def _private_key(self) -> "EllipticCurvePrivateKey":
        while not self._key:
            from cryptography.hazmat.primitives.asymmetric import ec

            (stored,) = await self._store.get("signing-key")
            if stored:
                self._key = ec.derive_private_key(int.from_bytes(stored), ec.SECP256R1())
            else:
                fresh = ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value
                await try_commit(self._store, Put("signing-key", fresh.to_bytes(32), expect=None))
        return self._key


def _key_id(key: "EllipticCurvePrivateKey") -> str:
    return hashlib.sha256(key.public_key().public_numbers().x.to_bytes(32)).hexdigest()[:16]
