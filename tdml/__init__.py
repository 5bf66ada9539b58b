"""The TDML library: everything that nodes and clients share. No daemons, no printing."""
