from tests.chain.fixtures import anvil, anvil_url, chain, dev, dev_url, short_memory  # noqa: F401
