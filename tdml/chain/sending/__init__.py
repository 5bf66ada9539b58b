"""What a `Sender` needs to get a transaction priced, mined and confirmed."""
