"""TUSD, an ERC-20 token of 6 decimals that anyone can mint: contracts/test/PlainToken.sol."""

from pathlib import Path

from eth_abi.abi import encode
from eth_utils import function_signature_to_4byte_selector

CODE = bytes.fromhex(Path(__file__).with_suffix(".hex").read_text())


def deploy_token(sender):
    return sender.send(None, CODE).contract_address


def mint(sender, token, to, amount):
    selector = function_signature_to_4byte_selector("mint(address,uint256)")
    return sender.send(token, selector + encode(["address", "uint256"], [to, amount]))
