"""Handing out presigned URLs, so that blobs pass between a caller and this node's bucket."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from tdml.core import Digest, Record, digest_record
from tdml.rpc import Listener, Method
from tdml.rpc.transfer import Lacking, Offer, ReadRule, Wanted, WriteRule
from tdml.storage.staging import Staging
from tdml.wallet import Address

URL_SECONDS = 60
"""A request must begin within this time. It is all that outlasts a caller's right to a blob."""


class Urls(Record, frozen=True):
    by_digest: dict[Digest, Annotated[str, Meta(max_length=16_384)]]


class PieceOffer(Record, frozen=True):
    offer: Offer
    piece: Annotated[int, Meta(ge=0)]
    """Which of each blob's ciphertext, as `staging.piece_sizes` cuts it."""


LOCATE = Method("blobs.locate", Wanted, Urls)
STAGE = Method("blobs.stage", PieceOffer, Urls)  # a blob that is held already gets no URL
ADOPT = Method("blobs.adopt", Offer, Lacking)


def serve_bucket(
    listener: Listener, readable: ReadRule, writable: WriteRule, staging: Staging
) -> None:
    """The rules are those of `serve_blobs`, and their vaults must lie in the staging's bucket."""

    def locate(caller: Address, wanted: Wanted) -> Urls:
        vault = readable(caller, wanted.scope, wanted.digests)
        return Urls(
            {each: staging.url_to_read(vault, each, URL_SECONDS) for each in wanted.digests}
        )

    def stage(caller: Address, request: PieceOffer) -> Urls:
        offer = request.offer
        vault, names = writable(caller, offer.scope, offer.sizes), _upload_names(caller, offer)
        return Urls(
            {
                digest: staging.url_to_write(names[digest], size, request.piece, URL_SECONDS)
                for digest, size in offer.sizes.items()
                if digest not in vault
            }
        )

    def adopt(caller: Address, offer: Offer) -> Lacking:
        vault, names = writable(caller, offer.scope, offer.sizes), _upload_names(caller, offer)
        for digest, size in offer.sizes.items():
            staging.adopt(names[digest], vault, digest, size)
        return Lacking()

    listener.serve(LOCATE, locate)
    listener.serve(STAGE, stage)
    listener.serve(ADOPT, adopt)


def _upload_names(caller: Address, offer: Offer) -> Mapping[Digest, str]:
    """Asking again gives the same name, so it gives no more room. Nor can callers meet in one."""
    return {digest: digest_record((caller, offer.scope, digest)) for digest in offer.sizes}
