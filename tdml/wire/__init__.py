"""Keys, sealed blobs, and the authenticated channels between nodes."""
