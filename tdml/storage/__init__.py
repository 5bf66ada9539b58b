"""Named byte streams in a folder or an S3 bucket, and encrypted blobs on top of them."""
